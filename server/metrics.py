"""Prometheus metrics, under vLLM's names with the prefix `ferrule:`."""

from collections.abc import Callable, Iterator, Sequence
from typing import get_args

from fastapi import APIRouter, Response
from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ferrule.core.engine import EngineStats
from ferrule.distributed.replicas import Replica
from ferrule.frontend.delta import Delta
from ferrule.frontend.output_processor import ClientRequest, Outcome, Output
from ferrule.server.context import ServerContext

_LATENCY_BUCKETS = [
    *(round(step * 10.0**power, 6) for power in range(-3, 3) for step in (1, 1.5, 2.5, 4, 6)),
    1000,
]
_GAUGES: dict[str, tuple[str, Callable[[EngineStats], float]]] = {
    "num_requests_running": ("Sequences in the running batch.", lambda s: s.num_running),
    "num_requests_waiting": ("Sequences that wait for their turn.", lambda s: s.num_waiting),
    "kv_cache_usage_perc": (
        "KV blocks held; 1 is all.",
        lambda s: s.num_blocks_held / max(1, s.num_blocks),
    ),
}
_COUNTERS: dict[str, tuple[str, Callable[[EngineStats], float]]] = {
    "prefix_cache_queries": ("Tokens looked up in the cache.", lambda s: s.prefix_cache_queries),
    "prefix_cache_hits": ("Tokens found in the cache.", lambda s: s.prefix_cache_hits),
    "num_preemptions": ("Sequences put back in the queue.", lambda s: s.preemptions),
    "graph_replays": ("Steps that replayed a graph.", lambda s: s.graph_replays),
    "graph_misses": ("Steps that had no graph to replay.", lambda s: s.graph_misses),
}


class _EngineCollector(Collector):
    """Reports each replica's latest `EngineStats` when Prometheus scrapes."""

    def __init__(self, model_name: str, replicas: Sequence[Replica]) -> None:
        self._model_name = model_name
        self._replicas = replicas

    def collect(self) -> Iterator[Metric]:
        labels = ["model_name", "engine"]
        up = GaugeMetricFamily("ferrule:engine_up", "0 once the engine has died.", labels=labels)
        for engine, replica in enumerate(self._replicas):
            up.add_metric([self._model_name, str(engine)], replica.is_up)
        yield up
        for kind, table in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for name, (help_text, read) in table.items():
                family = kind(f"ferrule:{name}", help_text, labels=labels)
                for engine, replica in enumerate(self._replicas):
                    is_stale = table is _GAUGES and not replica.is_up
                    value = 0 if is_stale else read(replica.stats)
                    family.add_metric([self._model_name, str(engine)], value)
                yield family


class PrometheusStatLogger:
    """The frontend's `StatLogger`, which keeps its counts in a Prometheus registry."""

    def __init__(self, model_name: str, replicas: Sequence[Replica]) -> None:
        self.registry = registry = CollectorRegistry()
        registry.register(_EngineCollector(model_name, replicas))
        ProcessCollector(registry=registry)

        def counter(name: str, help_text: str, *labels: str) -> Counter:
            return Counter(f"ferrule:{name}", help_text, ["model_name", *labels], registry=registry)

        def histogram(name: str, help_text: str) -> Histogram:
            return Histogram(
                f"ferrule:{name}",
                help_text,
                ["model_name"],
                registry=registry,
                buckets=_LATENCY_BUCKETS,
            ).labels(model_name)

        self._prompt_tokens = counter("prompt_tokens", "Prompt tokens run.").labels(model_name)
        self._generation_tokens = counter("generation_tokens", "Tokens made.").labels(model_name)
        self._ttft = histogram("time_to_first_token_seconds", "From arrival to a first token.")
        self._itl = histogram("inter_token_latency_seconds", "From a token to the next.")
        self._e2e_latency = histogram(
            "e2e_request_latency_seconds", "From arrival to the last token."
        )
        successes = counter("request_success", "Sequences that finished.", "finished_reason")
        self._successes = {
            reason: successes.labels(model_name, reason) for reason in ("stop", "length")
        }
        ends = counter("requests_ended", "Queued requests, by how they ended.", "outcome")
        self._ends = {outcome: ends.labels(model_name, outcome) for outcome in get_args(Outcome)}

    def record_output(
        self, request: ClientRequest, output: Output, now: float, last_output_at: float | None
    ) -> None:
        if isinstance(output, Delta):
            self._generation_tokens.inc(len(output.token_ids))
        if last_output_at is None:
            self._prompt_tokens.inc(len(request.prompt_of(output.index).token_ids))
            self._ttft.observe(now - request.received_at)
        else:
            self._itl.observe(now - last_output_at)
        if output.finish_reason is not None:
            self._e2e_latency.observe(now - request.received_at)
            self._successes["length" if output.finish_reason == "length" else "stop"].inc()

    def record_end(self, outcome: Outcome) -> None:
        self._ends[outcome].inc()


def create_router(context: ServerContext) -> APIRouter:
    """Starts recording the dispatcher's metrics, and returns the `/metrics` route."""
    router, dispatcher = APIRouter(), context.frontend.dispatcher
    stat_logger = PrometheusStatLogger(context.model_names[0], dispatcher.replicas)
    dispatcher.set_stat_logger(stat_logger)

    @router.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(stat_logger.registry), media_type=CONTENT_TYPE_LATEST)

    return router
