"""The op benchmark's figures, with the arithmetic that compares them and their table."""

from collections import Counter
from dataclasses import asdict, dataclass
from textwrap import fill
from typing import Any, Literal

from ferrule.conformance.bench.workloads import Workload
from ferrule.core.contract.device import Peaks

_WIDTH = 100
_ROW = "{:<16} {:<15} {:<9} {:>5} {:>8} {:>4} {:>10} {:>10} {:>8} {:>6}"
_HEADINGS = "op shape by calls each step work limit portable faster"


@dataclass(frozen=True, slots=True, kw_only=True)
class OpTiming:
    """The calls of one step that have the same op, spec and shapes. Figures are for one call."""

    kind: str
    shape: str
    implementation: str
    calls: int
    in_graph: bool
    seconds: float
    num_bytes: int | None
    flops: int | None
    """None, as is `num_bytes`, for a kind of op that has no cost model."""
    portable_seconds: float | None
    """None if the op is the portable one, or if no portable op can do its work."""

    @property
    def total_seconds(self) -> float:
        return self.calls * self.seconds

    def floor(self, peaks: Peaks | None) -> tuple[float, Literal["memory", "compute"]] | None:
        """Returns the least seconds that the device's peaks allow, and the peak that sets them."""
        if peaks is None or self.num_bytes is None or self.flops is None:
            return None
        memory = self.num_bytes / peaks.read_bytes_per_second
        compute = self.flops / peaks.flops_per_second
        return (compute, "compute") if compute > memory else (memory, "memory")


@dataclass(frozen=True, slots=True)
class WorkloadTiming:
    """One step's ops, from the one that takes most of it down."""

    workload: Workload
    ops: tuple[OpTiming, ...]

    @property
    def seconds(self) -> float:
        return sum(op.total_seconds for op in self.ops)

    def gains(self, peaks: Peaks | None) -> list[tuple[str, float]]:
        """Returns the seconds that each kind of op would save at the limit, largest first.

        Where no limit is known, for the device or for the kind, all of its time counts.
        """
        saved: dict[str, float] = {}
        for op in self.ops:
            least, _ = op.floor(peaks) or (0, None)
            if op.seconds > least:
                saved[op.kind] = saved.get(op.kind, 0) + op.calls * (op.seconds - least)
        return sorted(saved.items(), key=lambda item: -item[1])


@dataclass(frozen=True, slots=True, kw_only=True)
class BenchReport:
    """The figures of one run. `str(report)` gives the tables, and which kernel to write next."""

    device: str
    model: str
    precision: str
    portable_precision: str | None
    """None if no portable op was timed for comparison."""
    peaks: Peaks | None
    peaks_source: Literal["device", "ops"] | None
    """Whether the device measured its peaks, or they are the best rates that its ops reached."""
    is_whole_step: bool
    """False if `only` left ops out. No share of a step is then known."""
    notes: tuple[str, ...]
    workloads: tuple[WorkloadTiming, ...]

    def to_dict(self) -> dict[str, Any]:
        """Returns the `bench` field of the JSON report."""

        def op_fields(op: OpTiming, step: WorkloadTiming) -> dict[str, Any]:
            floor, share = op.floor(self.peaks), op.total_seconds / step.seconds
            return asdict(op) | {
                "share_of_step": share if self.is_whole_step else None,
                "share_of_limit": floor and floor[0] / op.seconds,
                "bound": floor and floor[1],
            }

        workloads = [
            asdict(step.workload)
            | {"seconds": step.seconds, "gains": dict(step.gains(self.peaks))}
            | {"ops": [op_fields(op, step) for op in step.ops]}
            for step in self.workloads
        ]
        return asdict(self) | {"workloads": workloads}

    def __str__(self) -> str:
        header = {
            "device": self.device,
            "model": f"{self.model}, with random weights",
            "precision": self.precision,
            "portable": self.portable_precision,
            "limits": self._describe_peaks(),
        }
        parts = ["\n".join(_wrap(f"{key:<10} ", text) for key, text in header.items() if text)]
        parts += map(self._table, self.workloads)
        notes = list(self.notes)
        ops = [op for step in self.workloads for op in step.ops]
        if any((floor := op.floor(self.peaks)) and floor[0] > 1.005 * op.seconds for op in ops):
            notes.append(
                "An op over 100% beats the way that the limit was measured: its data is in cache, "
                "it multiplies integers, or it is the better kernel."
            )
        if unknown := ", ".join(dict.fromkeys(op.kind for op in ops if op.num_bytes is None)):
            notes.append(f"There is no cost model for {unknown}, so no limit is known for it.")
        parts += ["\n".join(_wrap("", note) for note in notes), self._advice()]
        return "\n\n".join(filter(None, parts))

    def _describe_peaks(self) -> str:
        if self.peaks is None:
            return "not measured"
        rates = self.peaks.read_bytes_per_second, self.peaks.flops_per_second
        source = (
            "measured by the device" if self.peaks_source == "device" else "its best ops' rates"
        )
        return f"memory {_scaled(rates[0], 'B/s')}, compute {_scaled(rates[1], 'FLOP/s')}: {source}"

    def _table(self, step: WorkloadTiming) -> str:
        modes = Counter("in graphs" if op.in_graph else "eager" for op in step.ops)
        total = "a step" if self.is_whole_step else "in these ops"
        title = f"{step.workload}: {_duration(step.seconds)} {total}, {' and '.join(modes)}"
        lines = [title, _ROW.format(*_HEADINGS.split())]
        for op in step.ops:
            floor, portable, work = op.floor(self.peaks), op.portable_seconds, "-"
            if op.flops and floor and floor[1] == "compute":
                work = _scaled(op.flops, "FLOP")
            elif op.num_bytes is not None:
                work = _scaled(op.num_bytes, "B")
            share = op.total_seconds / step.seconds
            cells = (
                *(_cut(op.kind, 16), _cut(op.shape, 15), _cut(op.implementation, 9), op.calls),
                *(_duration(op.seconds), f"{share:.0%}" if self.is_whole_step else "-", work),
                f"{floor[0] / op.seconds:.0%} {_BOUNDS[floor[1]]}" if floor else "-",
                *((_duration(portable), _ratio(portable / op.seconds)) if portable else "--"),
            )
            lines.append(_ROW.format(*cells))
        return "\n".join(lines)

    def _advice(self) -> str:
        if not self.is_whole_step:
            return ""
        measure = (
            "would save with the kernel at the limit" if self.peaks else "spends in the kernel"
        )
        lines = [f"Write next, by the time that a step {measure}:"]
        width = max(len(str(step.workload)) for step in self.workloads)
        for step in self.workloads:
            gains = [
                f"{kind} ({_duration(saved)}, {saved / step.seconds:.0%})"
                for kind, saved in step.gains(self.peaks)[:2]
                if saved >= step.seconds / 100
            ]
            advice = ", then ".join(gains) or "no op has 1% of the step to gain"
            lines.append(_wrap(f"  {step.workload!s:<{width}}  ", advice))
        return "\n".join(lines)


_BOUNDS = {"memory": "mem ", "compute": "flop"}


def _wrap(label: str, text: str) -> str:
    return fill(text, _WIDTH, initial_indent=label, subsequent_indent=" " * len(label))


def _cut(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width - 1]}~"


def _digits(value: float) -> str:
    return (
        f"{value:.0f}" if value >= 99.95 else f"{value:.1f}" if value >= 9.995 else f"{value:.2f}"
    )


def _ratio(value: float) -> str:
    return f"{_digits(value)}x"


def _duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{_digits(seconds * scale)} {unit}"


def _scaled(value: float, unit: str) -> str:
    for power, prefix in (5, "P"), (4, "T"), (3, "G"), (2, "M"), (1, "k"):
        if value >= 0.9995 * 1000**power:
            return f"{_digits(value / 1000**power)} {prefix}{unit}"
    return f"{value:.0f} {unit}"
