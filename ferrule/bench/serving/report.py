"""The results of `ferrule bench serve`, as JSON and as tables."""

from collections.abc import Iterator, Sequence
from importlib.metadata import version
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel
from rich.console import Group
from rich.table import Table
from rich.text import Text

from ferrule.bench.serving.client import Reply, RequestFailed
from ferrule.bench.serving.options import LoadOptions
from ferrule.bench.serving.traffic import PlannedRequest

_BUSY_CPU_FRACTION = 0.8
_LATENCIES = {
    "ttft": "time to first token",
    "itl": "inter-token latency",
    "tpot": "time per output token",
    "e2el": "end-to-end latency",
    "send_delay": "wait before sending",
}


class RequestResult(NamedTuple):
    """A request that was sent, with its reply or its failure."""

    request: PlannedRequest
    due: float
    """The time at which it should have been sent, in seconds of `perf_counter`."""
    reply: Reply | RequestFailed


class Latency(BaseModel):
    """The distribution of one kind of latency, in milliseconds."""

    samples: int
    mean: float
    max: float
    percentiles: dict[str, float]


class Failures(BaseModel):
    """The failures of one kind."""

    count: int
    first_message: str


class ServingReport(BaseModel):
    """The serving benchmark's report. Tokens and latencies cover only completed requests."""

    version: int = 1
    """The format's version. Adding a field does not raise it."""
    ferrule_version: str
    url: str
    model: str
    load: LoadOptions
    seconds: float
    client_cpu_seconds: float
    completed: int
    failed: int
    failures: dict[str, Failures]
    prompt_tokens: int
    cached_prompt_tokens: int | None
    output_tokens: int
    short_replies: int
    tokens_are_estimated: bool
    requests_per_second: float
    output_tokens_per_second: float
    total_tokens_per_second: float
    latency_ms: dict[str, Latency | None]

    def render(self) -> Group:
        totals = Table.grid(padding=(0, 2))
        cached = f" ({self.cached_prompt_tokens:,} cached)" if self.cached_prompt_tokens else ""
        rows = {
            "target": f"{self.model} at {self.url}",
            "requests": f"{self.completed:,} completed, {self.failed:,} failed "
            f"in {self.seconds:,.2f} s, seed {self.load.seed}",
            "tokens": f"{self.prompt_tokens:,} in{cached}, {self.output_tokens:,} out",
            "throughput": f"{self.output_tokens_per_second:,.1f} output tokens/s, "
            f"{self.total_tokens_per_second:,.1f} in all, "
            f"{self.requests_per_second:,.2f} requests/s",
            "this client": f"{self.client_cpu_seconds / self.seconds:.0%} of a core",
        }
        for kind, failures in self.failures.items():
            rows[kind] = f"{failures.count:,} failed: {failures.first_message}"
        for label, text in rows.items():
            totals.add_row(label, Text(text, overflow="fold"))
        return Group(totals, *self._latency_table(), *map(Text, self._warnings()))

    def _latency_table(self) -> Iterator[Table]:
        measured = {name: latency for name, latency in self.latency_ms.items() if latency}
        if not measured:
            return
        table = Table("ms")
        for heading in ("mean", *(f"p{each}" for each in measured["e2el"].percentiles), "max"):
            table.add_column(heading, justify="right", overflow="fold")
        for name, latency in measured.items():
            values = latency.mean, *latency.percentiles.values(), latency.max
            table.add_row(_LATENCIES[name], *(f"{value:,.1f}" for value in values))
        yield table

    def _warnings(self) -> Iterator[str]:
        if self.tokens_are_estimated:
            yield "The server reported no usage: a word counts as a token in, a chunk as one out."
        elif self.short_replies and self.load.ignore_eos:
            yield (
                f"{self.short_replies:,} replies ended early: the context is too short, or the "
                "server does not honour ignore_eos."
            )
        if self.client_cpu_seconds > _BUSY_CPU_FRACTION * self.seconds:
            yield "This client was nearly always busy, so the server may be faster than it shows."


def summarize(
    results: Sequence[RequestResult],
    *,
    url: str,
    model: str,
    load: LoadOptions,
    seconds: float,
    cpu_seconds: float,
    percentiles: Sequence[float],
) -> ServingReport:
    """Computes throughput, latency distributions and failure counts from a run's results."""
    failures: dict[str, Failures] = {}
    samples: dict[str, list[float]] = {name: [] for name in _LATENCIES}
    prompt_tokens = output_tokens = short_replies = 0
    usages = []
    for request, due, reply in results:
        if isinstance(reply, RequestFailed):
            first = Failures(count=0, first_message=str(reply))
            failures.setdefault(reply.kind, first).count += 1
            continue
        usages.append(usage := reply.usage)
        generated = usage.output_tokens if usage else len(reply.outputs)
        prompt_tokens += usage.prompt_tokens if usage else request.prompt_tokens
        output_tokens += generated
        short_replies += generated < request.output_tokens
        samples["ttft"].append(reply.outputs[0] - reply.sent)
        samples["itl"] += [later - earlier for earlier, later in pairwise(reply.outputs)]
        if generated > 1:
            samples["tpot"].append((reply.finished - reply.outputs[0]) / (generated - 1))
        samples["e2el"].append(reply.finished - reply.sent)
        samples["send_delay"].append(max(0, reply.sent - due))

    cached = [usage.cached_tokens for usage in usages if usage and usage.cached_tokens is not None]
    return ServingReport(
        ferrule_version=version("ferrule"),
        url=url,
        model=model,
        load=load,
        seconds=seconds,
        client_cpu_seconds=cpu_seconds,
        completed=len(usages),
        failed=len(results) - len(usages),
        failures=failures,
        prompt_tokens=prompt_tokens,
        cached_prompt_tokens=sum(cached) if cached else None,
        output_tokens=output_tokens,
        short_replies=short_replies,
        tokens_are_estimated=not all(usages),
        requests_per_second=len(usages) / seconds,
        output_tokens_per_second=output_tokens / seconds,
        total_tokens_per_second=(prompt_tokens + output_tokens) / seconds,
        latency_ms={name: _latency(each, percentiles) for name, each in samples.items()},
    )


def _latency(seconds: list[float], percentiles: Sequence[float]) -> Latency | None:
    if not seconds:
        return None
    values = np.array(seconds) * 1000
    return Latency(
        samples=len(values),
        mean=values.mean(),
        max=values.max(),
        percentiles={f"{each:g}": float(np.percentile(values, each)) for each in percentiles},
    )
