"""Times what the host does for one decode step: scheduling, packing and updating.

The real engine and runner drive a device whose ops do nothing. Run it with no arguments.
"""

from contextlib import ExitStack, closing
from statistics import median
from time import perf_counter
from types import SimpleNamespace
from typing import Any

import numpy as np

from ferrule.backends import sdk
from ferrule.core.engine import Engine
from ferrule.core.gc_control import freeze_gc_heap
from ferrule.core.request import Request
from ferrule.core.startup import start_engine

ROUNDS, TURNS, STEPS = 5, 6, 16
"""The run's length: rounds, turns in a round, and steps in a turn, which fill one block."""


class NoDevice(sdk.Device[Any]):
    shares_host_memory = True

    def describe(self) -> str:
        return "none"

    def store(self, array: sdk.HostArray, dtype: sdk.DType) -> Any:
        return array

    def zeros(self, shape: tuple[int, ...], dtype: sdk.DType) -> Any:
        return None

    def upload(self, tree: sdk.Tree) -> sdk.Tree:
        return tree

    def download(self, tree: sdk.Tree) -> Any:
        return SimpleNamespace(wait=lambda: tree)

    def memory(self) -> sdk.MemoryReading:
        return sdk.MemoryReading(2**40, 2**40, 0, 0)


class NoBackend(sdk.RunnerBackend):
    name = "none"
    contract_version = 1

    @classmethod
    def probe(cls) -> sdk.Probe:
        return sdk.Probe(available=True, detail="")

    def create_device(self, rank: int) -> NoDevice:
        return NoDevice()


def _no_logprobs(_: object, logits: Any, targets: Any, counts: Any) -> sdk.LogprobRows[Any]:
    return sdk.LogprobRows(targets, targets, targets[:, None], targets[:, None])


def _idle(kind: type[Any], **members: Any) -> type[Any]:
    return type(kind.__name__, (kind,), {"name": "idle", **members})


class NoModel(sdk.Model[Any]):
    hidden_size = 1

    def __init__(self, spec: sdk.ModelSpec, ops: sdk.Ops[Any], settings: sdk.Settings) -> None:
        sizes = {"num_heads": 1, "num_kv_heads": 1, "head_size": 2, "scale": 1}
        spec_of_layer = sdk.AttentionSpec(**sizes, block_size=settings.block_size)
        self.attentions = [ops.get(sdk.Attention, spec_of_layer)]

    def load(self, weights: sdk.Weights) -> None:
        return None

    def forward(
        self, params: Any, token_ids: Any, kv: Any, metas: Any, prepared: Any = None
    ) -> Any:
        return token_ids, kv

    def logits(self, params: Any, hidden: Any) -> Any:
        return hidden


class Plugin:
    @sdk.hookimpl
    def ferrule_register_backends(self) -> Any:
        return [NoBackend]

    @sdk.hookimpl
    def ferrule_register_models(self) -> Any:
        return {"None": NoModel}

    @sdk.hookimpl
    def ferrule_register_ops(self, backend: sdk.Backend) -> Any:
        pool = {"bytes_per_block": lambda _: 1, "allocate": lambda *_: None}
        return [
            _idle(sdk.Attention, __call__=None, **pool),
            _idle(sdk.FillTokens, __call__=lambda _, token_ids, last: token_ids),
            _idle(sdk.TakeRows, __call__=lambda _, x, indices: indices),
            _idle(sdk.PutSparseRows, __call__=lambda _, table, rows: table),
            _idle(sdk.Sampler, __call__=lambda _, logits, rows, state: (rows.slots, state)),
            _idle(sdk.Logprobs, __call__=_no_logprobs),
        ]


def start_decoding(sequences: int, context: int, queued: int) -> Engine:
    plugins, length = sdk.Plugins(), context + ROUNDS * TURNS * (STEPS + 1) + 128
    plugins.add("none", Plugin())
    sizes = {"vocab_size": 50_000, "max_length": length}
    spec = sdk.ModelSpec(architecture="None", config={}, weight_files=(), dtype="float32", **sizes)
    options = {"max_num_seqs": sequences, "max_num_batched_tokens": 2**20, "async_scheduling": True}
    config = sdk.EngineConfig(model="none", device="none", spec=spec, **options)
    random, params = np.random.default_rng(0), sdk.SamplingParams(max_tokens=None)
    engine = start_engine(config, plugins)
    freeze_gc_heap()  # as the server's engine does
    for index in range(sequences + queued):
        prompt_length = context + index % 16 if index < sequences else 16
        engine.add(Request(index, random.integers(50_000, size=prompt_length).tolist(), params))
    while len(engine.step()) < sequences:
        pass
    return engine


def step_seconds(engine: Engine) -> float:
    """Returns the mean time of a step over one turn."""
    engine.step()  # the other engine has had the caches
    began = perf_counter()
    updates = sum(len(engine.step()) for _ in range(STEPS))
    seconds = perf_counter() - began
    assert updates == STEPS * engine.settings.limits.capacity
    return seconds / STEPS


def alternate(*cases: tuple[int, int, int]) -> list[list[float]]:
    """Returns each case's mean step time in each round. Cases take turns, to cancel drift."""
    with ExitStack() as stack:
        engines = [stack.enter_context(closing(start_decoding(*case))) for case in cases]
        turns = [[step_seconds(engine) for engine in engines] for _ in range(ROUNDS * TURNS)]
    means: list[list[float]] = np.reshape(turns, (ROUNDS, TURNS, -1)).mean(axis=1).tolist()
    return means


if __name__ == "__main__":
    larger = {
        "sequences": (2560, 512, 1000),
        "context": (256, 5120, 1000),
        "queue": (256, 512, 10_000),
    }
    rounds = {name: alternate((256, 512, 1000), case) for name, case in larger.items()}
    base = median(small for pairs in rounds.values() for small, _ in pairs)
    print(f"256 sequences of 512 tokens, 1,000 queued: {base * 1e3:.2f} ms a step")
    for name, pairs in rounds.items():
        ratio = median(large / small for small, large in pairs)
        print(f"ten times the {name}: {ratio:.1f} times as long")
