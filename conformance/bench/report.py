"""The op benchmark's figures, with the arithmetic that compares them and their table."""

from collections import Counter
from dataclasses import asdict, dataclass
from typing import Any, Literal

from ferrule.conformance.bench.workloads import Workload
from ferrule.conformance.report import wrap
from ferrule.core.contract.device import Peaks

_ROW = "{:<16} {:<15} {:<9} {:>5} {:>8} {:>4} {:>10} {:>10} {:>8} {:>6}"
_BOUNDS = {"memory": "mem ", "compute": "flop"}
_BEST = " (the best op's)"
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
    is_quantized: bool = False
    limits: Peaks | None = None
    """The rates that the op is held to."""

    @property
    def total_seconds(self) -> float:
        return self.calls * self.seconds

    @property
    def floor(self) -> tuple[float, Literal["memory", "compute"]] | None:
        """The least seconds that the limits allow, and the limit that sets them."""
        if self.limits is None or self.num_bytes is None or self.flops is None:
            return None
        memory = self.num_bytes / self.limits.read_bytes_per_second
        compute = self.flops / self.limits.flops_per_second
        return (compute, "compute") if compute > memory else (memory, "memory")


@dataclass(frozen=True, slots=True)
class WorkloadTiming:
    """One step's ops, from the one that takes most of it down."""

    workload: Workload
    ops: tuple[OpTiming, ...]

    @property
    def seconds(self) -> float:
        return sum(op.total_seconds for op in self.ops)

    def gains(self) -> list[tuple[str, float]]:
        """Returns the seconds that each kind of op would save at the limit, largest first.

        Where no limit is known, for the device or for the kind, all of its time counts.
        """
        saved: dict[str, float] = {}
        for op in self.ops:
            least, _ = op.floor or (0, None)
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
    """What the device measured. An op's `limits` may be higher."""
    is_whole_step: bool
    """False if `only` left ops out. No share of a step is then known."""
    notes: tuple[str, ...]
    workloads: tuple[WorkloadTiming, ...]

    def to_dict(self) -> dict[str, Any]:
        """Returns the `bench` field of the JSON report."""

        def op_fields(op: OpTiming, step: WorkloadTiming) -> dict[str, Any]:
            floor, share = op.floor, op.total_seconds / step.seconds
            return asdict(op) | {
                "share_of_step": share if self.is_whole_step else None,
                "share_of_limit": floor and floor[0] / op.seconds,
                "bound": floor and floor[1],
            }

        workloads = [
            asdict(step.workload)
            | {"seconds": step.seconds, "gains": dict(step.gains())}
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
            "limits": self._describe_limits(),
        }
        parts = ["\n".join(wrap(f"{key:<10} ", text) for key, text in header.items() if text)]
        parts += map(self._table, self.workloads)
        notes = list(self.notes)
        ops = self._ops
        if any(op.floor and op.floor[0] > 1.005 * op.seconds for op in ops):
            notes.append(
                "An op over 100% finds its data in cache, or reads memory faster than the "
                "measurement of the limit did."
            )
        if unknown := ", ".join(dict.fromkeys(op.kind for op in ops if op.num_bytes is None)):
            notes.append(f"There is no cost model for {unknown}, so no limit is known for it.")
        parts += ["\n".join(wrap("", note) for note in notes), self._advice()]
        return "\n\n".join(filter(None, parts))

    @property
    def _ops(self) -> list[OpTiming]:
        return [op for step in self.workloads for op in step.ops]

    def _describe_limits(self) -> str:
        limits = {op.is_quantized: op.limits for op in self._ops if op.limits}
        if not limits:
            return "not measured"
        memory = next(iter(limits.values())).read_bytes_per_second
        parts = [f"memory {_scaled(memory, 'B/s')}" + _BEST * (self.peaks is None)]
        for is_quantized, each in sorted(limits.items(), key=lambda item: item[0]):
            name = "quantized products" if is_quantized else "compute"
            is_measured = self.peaks and each.flops_per_second == self.peaks.flops_per_second
            parts += [
                f"{name} {_scaled(each.flops_per_second, 'FLOP/s')}{_BEST * (not is_measured)}"
            ]
        return ", ".join(parts)

    def _table(self, step: WorkloadTiming) -> str:
        modes = Counter("in graphs" if op.in_graph else "eager" for op in step.ops)
        total = "a step" if self.is_whole_step else "in these ops"
        title = f"{step.workload}: {_duration(step.seconds)} {total}, {' and '.join(modes)}"
        lines = [title, _ROW.format(*_HEADINGS.split())]
        for op in step.ops:
            floor, portable, work = op.floor, op.portable_seconds, "-"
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
            "would save with the kernel at the limit"
            if any(op.limits for op in self._ops)
            else "spends in the kernel"
        )
        lines = [f"Write next, by the time that a step {measure}:"]
        width = max(len(str(step.workload)) for step in self.workloads)
        for step in self.workloads:
            gains = [
                f"{kind} ({_duration(saved)}, {saved / step.seconds:.0%})"
                for kind, saved in step.gains()[:2]
                if saved >= step.seconds / 100
            ]
            advice = ", then ".join(gains) or "no op has 1% of the step to gain"
            lines.append(wrap(f"  {step.workload!s:<{width}}  ", advice))
        return "\n".join(lines)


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
