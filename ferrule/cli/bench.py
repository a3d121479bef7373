"""`ferrule bench`: a group whose default command is `offline`."""

from datetime import datetime
from functools import partial
from pathlib import Path
from random import randrange
from typing import Annotated, Any

import typer
from typer import Option
from typer.core import TyperGroup

from ferrule.cli.flags import with_engine_flags
from ferrule.core.config import EngineOptions
from ferrule.core.errors import ConfigError

_DEFAULT_COMMAND = "offline"


class _OfflineByDefault(TyperGroup):
    # The contexts are click's, which some versions of typer hold as a private copy.
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if args and args[0] not in (*self.commands, *ctx.help_option_names):
            args = [_DEFAULT_COMMAND, *args]
        return super().parse_args(ctx, args)

    def get_help(self, ctx: Any) -> str:
        default = self.commands[_DEFAULT_COMMAND]
        inner = default.context_class(default, ctx, info_name=f"[{_DEFAULT_COMMAND}]")
        return f"{super().get_help(ctx)}\n\n{default.get_help(inner)}"


bench = typer.Typer(
    name="bench",
    cls=_OfflineByDefault,
    help="Measure the engine, or any OpenAI server.",
    no_args_is_help=True,
    rich_markup_mode=None,
)


@bench.command()
@with_engine_flags
def offline(
    options: EngineOptions,
    repeats: Annotated[int, Option(min=1, help="Runs of each workload.")] = 3,
    json_path: Annotated[
        Path | None, Option("--json", dir_okay=False, help="Also write the results here.")
    ] = None,
) -> None:
    """Measure prefill, decode and batch throughput, or embedding (the default)."""
    from ferrule.bench import run_benchmarks
    from ferrule.core.plugins import Plugins

    # A mistyped folder or device should cost no download, nor the import of transformers.
    if json_path is not None and not json_path.parent.is_dir():
        raise ConfigError(f"--json: there is no folder {str(json_path.parent)!r}")
    plugins = Plugins.discover()
    plugins.choose_backend(options.device)
    from ferrule.frontend.checkpoint.resolve import resolve_config

    config = resolve_config(options, plugins)
    if config.spec.task == "score":
        raise ConfigError(
            "there is no workload for a reranker; give a model that generates or embeds"
        )
    if config.spec.task == "embed":
        from ferrule.bench.embedding import run_embedding_benchmark

        run_embedding_benchmark(options, repeats=repeats, json_path=json_path)
    else:
        run_benchmarks(config, repeats=repeats, json_path=json_path)


@bench.command()
@with_engine_flags
def compare(
    options: EngineOptions,
    gguf: Annotated[
        Path | None,
        Option(exists=True, dir_okay=False, help="The same weights, for llama.cpp and OpenVINO."),
    ] = None,
    llama_cpp: Annotated[
        Path | None,
        Option(exists=True, file_okay=False, help="The folder of llama-bench. Default: the path."),
    ] = None,
    threads: Annotated[
        int | None, Option(min=1, help="For every engine. Default: the physical cores.")
    ] = None,
    peer: Annotated[
        list[str] | None, Option(metavar="NAME", help="Only this peer; may be repeated.")
    ] = None,
    workload: Annotated[
        list[str] | None, Option(metavar="NAME", help="Only this workload; may be repeated.")
    ] = None,
    repeats: Annotated[int, Option(min=1, help="Runs of each workload.")] = 3,
    json_path: Annotated[
        Path | None, Option("--json", dir_okay=False, help="Also write the results here.")
    ] = None,
    chart: Annotated[
        Path | None, Option(metavar="FILE.svg", dir_okay=False, help="Also draw them here.")
    ] = None,
) -> None:
    """Measure Ferrule beside the CPU peers that are installed."""
    from rich.console import Console

    from ferrule.bench.compare import chart as charts
    from ferrule.bench.compare import run
    from ferrule.bench.output import check_writable, write_json

    for flag, path in (("--json", json_path), ("--chart", chart)):
        if path is not None:
            check_writable(path, flag)
    setup = run.set_up(options, threads, gguf, llama_cpp)
    if setup.config.spec.task != "generate":
        raise ConfigError("this model cannot generate; `ferrule bench MODEL` compares an embedder")
    comparison = run.compare(
        setup, peer or [], workload or [], repeats, partial(typer.echo, err=True)
    )
    Console().print(comparison.render())
    if json_path is not None:
        write_json(comparison, json_path)
    if chart is not None:
        chart.write_text(charts.draw(comparison), encoding="utf-8")


@bench.command()
def serve(
    base_url: Annotated[
        str | None, Option(metavar="URL", help="The server, in place of --host and --port.")
    ] = None,
    host: Annotated[str, Option(help="The server's address.")] = "127.0.0.1",
    port: Annotated[int, Option(min=1, max=65535, help="The server's port.")] = 8000,
    backend: Annotated[
        str | None,
        Option(metavar="openai|openai-chat", help="Completions (the default) or chat."),
    ] = None,
    endpoint: Annotated[
        str | None, Option(metavar="PATH", help="Default: the backend's path under /v1.")
    ] = None,
    model: Annotated[
        str | None, Option(metavar="NAME", help="Default: the first in /v1/models.")
    ] = None,
    served_model_name: Annotated[
        str | None, Option(metavar="NAME", help="Sent in place of --model.")
    ] = None,
    api_key: Annotated[
        str | None,
        Option(envvar=["FERRULE_API_KEY", "OPENAI_API_KEY"], help="Sent as a bearer token."),
    ] = None,
    header: Annotated[
        list[str] | None, Option(metavar="KEY=VALUE", help="A header; may be repeated.")
    ] = None,
    dataset_name: Annotated[str, Option(metavar="random", help="The only dataset.")] = "random",
    num_prompts: Annotated[int, Option(help="Requests to send.")] = 32,
    random_input_len: Annotated[
        int, Option("--random-input-len", "--input-len", help="Tokens in a prompt.")
    ] = 128,
    random_output_len: Annotated[
        int, Option("--random-output-len", "--output-len", help="Tokens in a reply.")
    ] = 64,
    random_range_ratio: Annotated[
        float, Option(help="Both lengths vary by up to this share, either way.")
    ] = 0,
    random_prefix_len: Annotated[int, Option(help="Further tokens that all prompts share.")] = 0,
    request_rate: Annotated[
        float, Option(help="Requests a second; inf sends all at once.")
    ] = float("inf"),
    burstiness: Annotated[
        float, Option(help="1 is Poisson arrivals, less is burstier, inf is even.")
    ] = 1,
    max_concurrency: Annotated[int | None, Option(help="Most requests open at once.")] = None,
    num_warmups: Annotated[int, Option(help="Unmeasured requests to send first.")] = 0,
    temperature: Annotated[float, Option(help="0 is greedy.")] = 0,
    ignore_eos: Annotated[bool, Option(help="Ask for replies of the full length.")] = True,
    extra_body: Annotated[str, Option(metavar="JSON", help="More fields for each request.")] = "{}",
    seed: Annotated[
        int | None, Option(help="Default: a new one, so that a rerun finds nothing cached.")
    ] = None,
    request_timeout: Annotated[float, Option(help="Seconds that a request may take.")] = 600,
    ready_check_timeout_sec: Annotated[
        float, Option(help="Seconds to wait for a server that is starting.")
    ] = 0,
    metric_percentiles: Annotated[str, Option(metavar="LIST", help="To report.")] = "50,90,99",
    json_path: Annotated[
        Path | None,
        Option("--json", "--result-filename", dir_okay=False, help="Also write the results here."),
    ] = None,
    save_result: Annotated[
        bool, Option("--save-result", help="Write them to a file named after the time.")
    ] = False,
    result_dir: Annotated[Path, Option(file_okay=False, help="The folder of that file.")] = Path(),
) -> None:
    """Load an OpenAI endpoint. The exit status is 1 if a request fails."""
    import asyncio

    from rich.console import Console

    from ferrule.bench.output import check_writable, write_json
    from ferrule.bench.serving.options import Load, Target, parse_percentiles
    from ferrule.bench.serving.run import measure_server

    if dataset_name != "random":
        raise ConfigError(f"--dataset-name: {dataset_name!r} is not supported; 'random' is")
    target = Target(
        base_url=base_url or f"http://{f'[{host}]' if ':' in host else host}:{port}",
        backend=backend,
        endpoint=endpoint,
        model=served_model_name or model,
        api_key=api_key,
        header=header or [],
        request_timeout=request_timeout,
        ready_check_timeout_sec=ready_check_timeout_sec,
    )
    load = Load(
        num_prompts=num_prompts,
        random_input_len=random_input_len,
        random_output_len=random_output_len,
        random_range_ratio=random_range_ratio,
        random_prefix_len=random_prefix_len,
        request_rate=request_rate,
        burstiness=burstiness,
        max_concurrency=max_concurrency,
        num_warmups=num_warmups,
        temperature=temperature,
        ignore_eos=ignore_eos,
        extra_body=extra_body,
        seed=randrange(2**31) if seed is None else seed,
    )
    percentiles = parse_percentiles(metric_percentiles)
    if json_path is None and save_result:
        json_path = Path(f"bench-serve-{datetime.now():%Y%m%d-%H%M%S}.json")
    if json_path is not None:
        check_writable(json_path := result_dir / json_path)

    report = asyncio.run(measure_server(target, load, percentiles))
    Console().print(report.render())
    if json_path is not None:
        write_json(report, json_path)
        print(f"Wrote {json_path}")
    raise typer.Exit(1 if report.failed else 0)
