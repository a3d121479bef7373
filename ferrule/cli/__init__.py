"""The `ferrule` command. Each command imports what it needs when it runs, to keep --help quick."""

import sys
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer

from ferrule.cli.bench import bench
from ferrule.cli.conformance import conformance
from ferrule.cli.flags import with_engine_flags
from ferrule.cli.serve import serve
from ferrule.cli.serve_arguments import ServeCommand
from ferrule.core.config import EngineOptions
from ferrule.core.errors import FerruleError
from ferrule.core.logs import show_logs

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # rich's table cuts long flags short on an 80-column terminal
    context_settings={
        "help_option_names": ["-h", "--help"],
        "token_normalize_func": lambda name: name.replace("_", "-"),
    },
)

ChatTemplate = Annotated[
    str | None, typer.Option(metavar="FILE", help="A Jinja template in place of the model's.")
]


def main() -> None:
    show_logs("uvicorn.access")
    try:
        app(prog_name="ferrule")
    except FerruleError as error:
        sys.exit(f"ferrule: error: {error}")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"ferrule {version('ferrule')}")
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """An LLM inference engine that is easy to port to new hardware."""


app.command(cls=ServeCommand)(serve)


@app.command()
@with_engine_flags
def chat(
    options: EngineOptions,
    system_prompt: Annotated[str | None, typer.Option(help="The system message.")] = None,
    temperature: Annotated[float, typer.Option(help="0 is greedy.")] = 0.7,
    max_tokens: Annotated[int | None, typer.Option(help="Most tokens in a reply.")] = None,
    chat_template: ChatTemplate = None,
) -> None:
    """Talk to a model in the terminal."""
    from ferrule.cli.terminal_chat import run_chat
    from ferrule.core.sampling import SamplingParams

    params = SamplingParams(temperature=temperature, max_tokens=max_tokens)
    run_chat(options, params, system_prompt, chat_template)


@app.command()
@with_engine_flags
def tune(options: EngineOptions) -> None:
    """Find the fastest kernel settings for this device and a model's shapes, and store them."""
    from ferrule.core.plugins import Plugins

    plugins = Plugins.discover()
    plugins.choose_backend(options.device)  # before transformers is imported
    from ferrule.backends.runner.tuning import tune
    from ferrule.frontend.checkpoint.resolve import resolve_config

    config = resolve_config(options.model_copy(update={"load_format": "dummy"}), plugins)
    for line in tune(config, plugins):
        print(line, flush=True)


@app.command()
def devices() -> None:
    """List the backends, whether each can run here, and any plugin that is broken."""
    from ferrule.cli.device_table import show_devices
    from ferrule.core.plugins import Plugins

    show_devices(Plugins.discover())


@app.command()
def new_backend(
    name: Annotated[str, typer.Argument(help="What --device will call it.")],
    folder: Annotated[
        Path | None, typer.Argument(metavar="[DIR]", help="A new folder. Default: ferrule-NAME.")
    ] = None,
) -> None:
    """Write the package of a working backend for a torch device."""
    from ferrule.core.plugins import Plugins
    from ferrule.new_backend import next_steps, write_backend

    print(next_steps(name, write_backend(name, folder, Plugins.discover())))


app.add_typer(bench)
app.command()(conformance)
