"""Runs the standard workloads on an engine in this process."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from dataclasses import astuple
from functools import partial
from importlib.metadata import version
from pathlib import Path
from statistics import median
from typing import NamedTuple

from rich.console import Console

from ferrule.backends.runner.backend import RunnerBackend
from ferrule.bench.cost import DecoderCosts
from ferrule.bench.output import check_writable, write_json
from ferrule.bench.report import Report, WorkloadResult
from ferrule.bench.workloads import WORKLOADS, Workload, time_workload
from ferrule.core.config import EngineConfig
from ferrule.core.contract.device import Peaks
from ferrule.core.engine import Engine
from ferrule.core.errors import ConfigError
from ferrule.core.plugins import Plugins
from ferrule.distributed.launch import launch_engine
from ferrule.models.decoder import Decoder

_PROBE_BYTES = 2**26, 2**30
"""Bandwidth is measured on as many bytes as the weights have, within these bounds."""


class _Run(NamedTuple):
    workload: Workload
    seconds: float
    peaks: Peaks | None


def run_benchmarks(config: EngineConfig, *, repeats: int, json_path: Path | None) -> None:
    if json_path is not None:
        check_writable(json_path)
    report = measure(config, repeats)
    Console().print(report.table())
    if json_path is not None:
        write_json(report, json_path)


def measure(config: EngineConfig, repeats: int) -> Report:
    plugins = Plugins.discover()
    backend = plugins.choose_backend(config.device)(config)
    model = plugins.model(config.spec.architecture)
    with ExitStack() as stack:
        engine = stack.enter_context(closing(launch_engine(config, plugins)))
        longest = max(workload.prompt_tokens + workload.output_tokens for workload in WORKLOADS)
        if engine.settings.max_model_len < longest:
            raise ConfigError(f"the workloads need a --max-model-len of at least {longest}")
        costs, probe = None, _no_peaks
        is_whole = config.tensor_parallel_size == 1  # one device's peaks are not a group's
        if is_whole and isinstance(backend, RunnerBackend) and issubclass(model, Decoder):
            spec, precision = config.spec, backend.precision()
            costs = DecoderCosts(model.layout(spec.config), spec.vocab_size, precision)
            device = stack.enter_context(closing(backend.create_device(rank=0)))
            size = min(max(costs.weight_bytes, _PROBE_BYTES[0]), _PROBE_BYTES[1])
            probe = partial(device.measure_peaks, precision, size)
        runs = _alternate(engine, probe, repeats)
        description = engine.executor.describe()

    peaks = [run.peaks for run in runs if run.peaks]
    return Report(
        ferrule_version=version("ferrule"),
        model=config.model,
        engine=description,
        read_bytes_per_second=_median(each.read_bytes_per_second for each in peaks),
        flops_per_second=_median(each.flops_per_second for each in peaks),
        workloads=[
            _result(workload, [run for run in runs if run.workload == workload], costs)
            for workload in WORKLOADS
        ],
    )


def _no_peaks() -> Peaks | None:
    return None


def _alternate(engine: Engine, probe: Callable[[], Peaks | None], repeats: int) -> list[_Run]:
    """A shared machine's limits drift, so each run is held to the better probe on either side."""
    time_workload(engine, WORKLOADS[0])  # touches the memory that the runs will use
    runs, before = [], probe()
    for workload in WORKLOADS * repeats:
        seconds, after = time_workload(engine, workload), probe()
        peaks = Peaks(*map(max, astuple(before), astuple(after))) if before and after else None
        runs.append(_Run(workload, seconds, peaks))
        before = after
    return runs


def _median(values: Iterable[float]) -> float | None:
    listed = list(values)
    return median(listed) if listed else None


def _result(workload: Workload, runs: list[_Run], costs: DecoderCosts | None) -> WorkloadResult:
    rates = [workload.counted_tokens / run.seconds for run in runs]
    cost = costs.of(workload) if costs else None
    return WorkloadResult(
        name=workload.name,
        requests=workload.requests,
        prompt_tokens=workload.prompt_tokens,
        output_tokens=workload.output_tokens,
        tokens_per_second=median(rates),
        runs=rates,
        share_of_read_bandwidth=_median(
            cost.bytes_read / seconds / peaks.read_bytes_per_second
            for _, seconds, peaks in runs
            if cost and peaks
        ),
        share_of_fma_rate=_median(
            cost.flops / seconds / peaks.flops_per_second
            for _, seconds, peaks in runs
            if cost and peaks
        ),
    )
