"""Runs the compared engines in turn, so that drift in a machine's speed affects them alike."""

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
from ferrule.bench.compare.engines import PEERS, EngineAdapter, Ferrule, FerruleFloat, Setup
from ferrule.bench.compare.report import Comparison, WorkloadRuns
from ferrule.bench.cost import ModelCosts, model_costs
from ferrule.bench.peaks import higher_peaks, measure_peaks
from ferrule.bench.workloads import LONG_DECODE, WORKLOADS, Workload
from ferrule.core.config import EngineConfig, EngineOptions
from ferrule.core.contract.device import Peaks
from ferrule.core.errors import ConfigError
from ferrule.core.host import usable_cores
from ferrule.core.plugins import Plugins
from ferrule.frontend.checkpoint.resolve import resolve_config

_WARMUP = Workload("warmup", requests=8, prompt_tokens=64, output_tokens=4, timed="all")
"""An untimed workload with as many tokens as a timed prompt, which touches the same buffers."""
_OTHER_WORKLOADS = "start", "divergence"
_SETTLE_SECONDS = 0.3
"""The pause before a run, which outlasts the spinning of the last engine's idle threads."""
_IMPORTS = "import torch; from transformers import AutoTokenizer"
_FIRST_TOKEN = """
import json, sys
from ferrule import LLM, SamplingParams
LLM(**json.loads(sys.argv[1])).generate("Hi", SamplingParams(max_tokens=1), use_tqdm=False)
"""


class _AdapterProcess(BaseManager):
    """A child process that holds one engine adapter."""


_ADAPTERS: tuple[type[EngineAdapter], ...] = Ferrule, FerruleFloat, *PEERS
for _kind in _ADAPTERS:
    _AdapterProcess.register(_kind.__name__, _kind)


def make_setup(
    options: EngineOptions, threads: int | None, gguf: Path | None, llama_cpp: Path | None
) -> Setup:
    """Resolves the model, and gives Ferrule the same thread count as the peers."""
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
    log: Callable[[str], None],
) -> Comparison:
    """Measures Ferrule and the peers on the workloads. An empty list of either means all."""
    config, all_workloads = setup.config, (*WORKLOADS, LONG_DECODE)
    workloads = _select(
        "--workload", workloads, [*(w.name for w in all_workloads), *_OTHER_WORKLOADS]
    )
    peers = _select("--peer", peers, [peer.name for peer in PEERS])
    timed = [workload for workload in all_workloads if workload.name in workloads]
    absent = {
        p.name: why for p in PEERS if p.name in peers and (why := p.unavailable_reason(setup))
    }
    kinds = [kind for kind in _ADAPTERS if kind.name in {Ferrule.name, *peers} - set(absent)]

    plugins = Plugins.discover()
    backend, costs = plugins.choose_backend(config.device)(config), None
    if isinstance(backend, RunnerBackend) and not config.spec.pooling:
        model = plugins.model(config.spec.architecture, backend)
        costs = model_costs(model, config.spec, backend.precision())
    if costs is None or not isinstance(backend, RunnerBackend):
        raise ConfigError(
            "the comparison needs a built-in family that generates, on a RunnerBackend"
        )
    for workload in timed:
        length = workload.prompt_tokens + workload.output_tokens
        if length > backend.settings.max_model_len:
            raise ConfigError(f"--workload {workload.name!r} needs a context of {length} tokens")
    if not config.quantization and backend.precision().quantization:
        kinds.insert(1, FerruleFloat)

    with ExitStack() as stack:
        device = stack.enter_context(closing(backend.create_device(rank=0)))
        adapters = {kind.name: _start_adapter(kind, setup, stack) for kind in kinds}
        peaks: list[Peaks] = []

        def probe() -> Peaks | None:
            if reading := measure_peaks(device, backend.precision(), costs.weight_bytes):
                peaks.append(reading)
            return reading

        rows = [_measure(workload, adapters, repeats, costs, probe, log) for workload in timed]
        engines = {name: adapter.describe() for name, adapter in adapters.items()}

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
        startup = _measure_startup(config, repeats)
        comparison.seconds_to_first_token, comparison.seconds_to_import = startup
    if "divergence" in workloads and config.quantization:
        from ferrule.bench.compare.divergence import measure_divergence

        comparison.divergence = measure_divergence(config)
    return comparison


def _select(flag: str, names: Sequence[str], known: list[str]) -> Sequence[str]:
    if unknown := [name for name in names if name not in known]:
        raise ConfigError(f"{flag} {unknown[0]!r} is unknown; choose from {', '.join(known)}")
    return names or known


def _start_adapter(kind: type[EngineAdapter], setup: Setup, stack: ExitStack) -> EngineAdapter:
    process = stack.enter_context(_AdapterProcess(ctx=get_context("spawn")))
    adapter: EngineAdapter = getattr(process, kind.__name__)(setup)
    adapter.run(_WARMUP)
    return adapter


def _measure(
    workload: Workload,
    adapters: dict[str, EngineAdapter],
    repeats: int,
    costs: ModelCosts,
    probe: Callable[[], Peaks | None],
    log: Callable[[str], None],
) -> WorkloadRuns:
    runs: dict[str, list[float]] = {name: [] for name in adapters}
    cost, fractions = costs.of(workload), []
    for _ in range(repeats):
        for name, adapter in adapters.items():
            sleep(_SETTLE_SECONDS)
            before = probe() if name == Ferrule.name else None
            seconds = adapter.run(workload)
            runs[name].append(workload.counted_tokens / seconds)
            log(f"{workload.name}, {name}: {runs[name][-1]:,.1f} tokens/s")
            if before and (peaks := higher_peaks(before, probe())):
                read = cost.bytes_read / seconds / peaks.read_bytes_per_second
                fractions.append((read, cost.flops / seconds / peaks.flops_per_second))
    of_read, of_fma = map(median, zip(*fractions, strict=True)) if fractions else (None, None)
    return WorkloadRuns(
        name=workload.name, runs=runs, share_of_read_bandwidth=of_read, share_of_fma_rate=of_fma
    )


def _measure_startup(config: EngineConfig, repeats: int) -> tuple[float, float]:
    """Returns a new process's median seconds to its first token, and those of the imports alone."""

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
