"""Runs the contenders in turn, so that a machine's drift falls on all of them alike."""

import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import astuple
from multiprocessing import get_context
from multiprocessing.managers import BaseManager
from pathlib import Path
from statistics import median
from time import perf_counter, sleep

from ferrule.backends.runner.backend import RunnerBackend
from ferrule.bench.compare.contenders import PEERS, Contender, Ferrule, FerruleFloat, Setup
from ferrule.bench.compare.report import Comparison, Row
from ferrule.bench.cost import DecoderCosts
from ferrule.bench.workloads import LONG_DECODE, WORKLOADS, Workload
from ferrule.core.config import EngineConfig, EngineOptions
from ferrule.core.contract.device import Peaks
from ferrule.core.errors import ConfigError
from ferrule.core.host import usable_cores
from ferrule.core.plugins import Plugins
from ferrule.frontend.checkpoint.resolve import resolve_config
from ferrule.models.decoder import Decoder

_WARMUP = Workload("warmup", requests=8, prompt_tokens=64, output_tokens=4, timed="all")
"""As many tokens as a timed prompt, so that its buffers have been touched."""
_EXTRAS = "start", "divergence"
_SETTLE_SECONDS = 0.3
"""Longer than any contender's threads spin after their work."""
_IMPORTS = "import torch; from transformers import AutoTokenizer"
_FIRST_TOKEN = """
import json, sys
from ferrule import LLM, SamplingParams
LLM(**json.loads(sys.argv[1])).generate("Hi", SamplingParams(max_tokens=1), use_tqdm=False)
"""


class _Host(BaseManager):
    """A process that holds one contender."""


_KINDS: tuple[type[Contender], ...] = Ferrule, FerruleFloat, *PEERS
for _kind in _KINDS:
    _Host.register(_kind.__name__, _kind)


def set_up(
    options: EngineOptions, threads: int | None, gguf: Path | None, llama_cpp: Path | None
) -> Setup:
    threads = threads or usable_cores()
    if "threads" in Plugins.discover().choose_backend(options.device).Options.model_fields:
        backend_options = options.backend_options | {"threads": threads}
        options = options.model_copy(update={"backend_options": backend_options})
    return Setup(resolve_config(options), threads, gguf, llama_cpp)


def compare(
    setup: Setup,
    peers: Sequence[str],
    workloads: Sequence[str],
    repeats: int,
    say: Callable[[str], None],
) -> Comparison:
    """Empty `peers` or `workloads` mean all. "start" and "divergence" count as workloads."""
    config, every_workload = setup.config, (*WORKLOADS, LONG_DECODE)
    workloads = _chosen("--workload", workloads, [*(w.name for w in every_workload), *_EXTRAS])
    peers = _chosen("--peer", peers, [peer.name for peer in PEERS])
    timed = [workload for workload in every_workload if workload.name in workloads]
    absent = {p.name: why for p in PEERS if p.name in peers and (why := p.why_absent(setup))}
    kinds = [kind for kind in _KINDS if kind.name in {Ferrule.name, *peers} - set(absent)]

    plugins = Plugins.discover()
    backend, model = (
        plugins.choose_backend(config.device)(config),
        plugins.model(config.spec.architecture),
    )
    if config.spec.pooling or not (
        isinstance(backend, RunnerBackend) and issubclass(model, Decoder)
    ):
        raise ConfigError(
            "the comparison needs a built-in family that generates, on a RunnerBackend"
        )
    for workload in timed:
        if (
            length := workload.prompt_tokens + workload.output_tokens
        ) > backend.settings.max_model_len:
            raise ConfigError(f"--workload {workload.name!r} needs a context of {length} tokens")
    costs = DecoderCosts(
        model.layout(config.spec.config), config.spec.vocab_size, backend.precision()
    )

    if not config.quantization and backend.precision().quantization:
        kinds.insert(1, FerruleFloat)

    with ExitStack() as stack:
        device = stack.enter_context(closing(backend.create_device(rank=0)))
        contenders = {kind.name: _start(kind, setup, stack) for kind in kinds}
        peaks: list[Peaks] = []

        def probe() -> Peaks | None:
            size = min(max(costs.weight_bytes, 2**26), 2**30)
            found = device.measure_peaks(backend.precision(), size)
            peaks.extend(filter(None, [found]))
            return found

        rows = [_measure(workload, contenders, repeats, costs, probe, say) for workload in timed]
        engines = {name: contender.describe() for name, contender in contenders.items()}

    bandwidth, flops = (
        map(median, zip(*map(astuple, peaks), strict=True)) if peaks else (None, None)
    )
    comparison = Comparison(
        model=config.model,
        quantization=config.quantization,
        threads=setup.threads,
        engines=engines,
        absent=absent,
        read_bytes_per_second=bandwidth,
        flops_per_second=flops,
        workloads=rows,
    )
    if "start" in workloads:
        comparison.seconds_to_first_token, comparison.seconds_to_import = _starts(config, repeats)
    if "divergence" in workloads and config.quantization:
        from ferrule.bench.compare.divergence import measure_divergence

        comparison.divergence = measure_divergence(config)
    return comparison


def _chosen(flag: str, chosen: Sequence[str], known: list[str]) -> Sequence[str]:
    if unknown := [name for name in chosen if name not in known]:
        raise ConfigError(f"{flag} {unknown[0]!r} is unknown; choose from {', '.join(known)}")
    return chosen or known


def _start(kind: type[Contender], setup: Setup, stack: ExitStack) -> Contender:
    host = stack.enter_context(_Host(ctx=get_context("spawn")))
    contender: Contender = getattr(host, kind.__name__)(setup)
    contender.seconds(_WARMUP)
    return contender


def _measure(
    workload: Workload,
    contenders: dict[str, Contender],
    repeats: int,
    costs: DecoderCosts,
    probe: Callable[[], Peaks | None],
    say: Callable[[str], None],
) -> Row:
    runs: dict[str, list[float]] = {name: [] for name in contenders}
    cost, shares = costs.of(workload), []
    for _ in range(repeats):
        for name, contender in contenders.items():
            sleep(_SETTLE_SECONDS)
            before = probe() if name == Ferrule.name else None
            seconds = contender.seconds(workload)
            runs[name].append(workload.counted_tokens / seconds)
            say(f"{workload.name}, {name}: {runs[name][-1]:,.1f} tokens/s")
            if before and (after := probe()):  # held to the better reading on either side
                bandwidth, flops = map(max, astuple(before), astuple(after))
                shares.append((cost.bytes_read / seconds / bandwidth, cost.flops / seconds / flops))
    read, multiplied = map(median, zip(*shares, strict=True)) if shares else (None, None)
    return Row(
        name=workload.name, runs=runs, share_of_read_bandwidth=read, share_of_fma_rate=multiplied
    )


def _starts(config: EngineConfig, repeats: int) -> tuple[float, float]:
    """From a process's start to its first token, and to the end of the imports that it needs."""

    def seconds(script: str) -> float:
        options = config.model_dump_json(include=set(EngineOptions.model_fields))
        command = [sys.executable, "-P", "-c", f"{script}\nimport os; os._exit(0)", options]
        began = perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        return perf_counter() - began

    ours, imports = zip(
        *[(seconds(_FIRST_TOKEN), seconds(_IMPORTS)) for _ in range(repeats)], strict=True
    )
    return median(ours), median(imports)
