"""Checks for backends that compile every step ahead of time, or keep their graphs on disk."""

import gc
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
from safetensors.numpy import load_file, save_file

from ferrule.backends.runner.launcher import body_key
from ferrule.backends.runner.model_runner import ModelRunner
from ferrule.conformance.backend_under_test import BackendUnderTest
from ferrule.conformance.check import Checks, NotClaimed, case, pluralize, require
from ferrule.conformance.families import BASE_FAMILY
from ferrule.conformance.harness.compiler import CompilerLog, with_compiler_log
from ferrule.conformance.harness.engine import EngineHarness
from ferrule.conformance.harness.traffic import TrafficGenerator, ascending_tokens, greedy
from ferrule.conformance.memory_budget import TEST_ARRAY_BYTES
from ferrule.core.config import EngineConfig
from ferrule.core.contract.device import HostArray

checks = Checks("graphs")


@dataclass(frozen=True, slots=True)
class _Start:
    """One start of an engine, after it has served a few requests."""

    log: CompilerLog
    error: Exception | None
    """What was wrong with the results. It is kept for the check that is about them."""

    def require_right_results(self) -> None:
        if error := self.log.failure or self.error:
            raise error


def _require_fingerprints(target: BackendUnderTest) -> None:
    target.runner_backend(target.config())
    if target.capabilities.eager_fallback and not target.capabilities.caches_graphs:
        raise NotClaimed("graphs are captured anew at each start, and steps may run eagerly")


def _config(target: BackendUnderTest, **spec: Any) -> EngineConfig:
    """Returns a config with few graphs to compile, in the dtype that shows small faults best."""
    sizes: dict[str, Any] = {"num_kv_blocks": None} if target.has_own_memory else {}
    tokens = min(target.sizes()["max_num_batched_tokens"], target.prefix_unit)
    sizes |= {"max_num_seqs": 1, "max_num_batched_tokens": tokens}
    config = target.config(dtype=target.dtypes[0], **sizes)
    return config.model_copy(update={"spec": config.spec.model_copy(update=spec)})


def _start(target: BackendUnderTest, config: EngineConfig, stored: dict[str, bytes]) -> _Start:
    """Starts an engine with `stored` as its cache, and has it run each kind of graph."""
    target.stop_engine()
    log = CompilerLog(dict(stored))
    backend_class = with_compiler_log(target.backend_class, log)
    with closing(EngineHarness(backend_class, config, target.plugins)) as harness:
        traffic = TrafficGenerator(harness, harness.settings.max_model_len)
        traffic.add(3, ascending_tokens(2, prompt_logprobs=1))
        traffic.add(2, greedy(2, logprobs=None), constrained=True)
        try:
            traffic.finish()
        except Exception as error:
            return _Start(log, error.with_traceback(None))  # its frames hold the KV pool
    return _Start(log, None)


def _first_start(target: BackendUnderTest) -> _Start:
    return _start(target, _config(target), {})


def _other_values(weight: HostArray) -> HostArray:
    """Moves and shrinks the values, so that a scale or a sum worked out from them changes too."""
    return (np.roll(weight, 1, -1) * 0.875).astype(weight.dtype)


def _second_start(target: BackendUnderTest) -> _Start:
    """Starts again from the first start's graphs, with another seed and other weights."""
    (path,) = _config(target).spec.weight_files
    moved = target.folder / "other-weights.safetensors"
    save_file({name: _other_values(each) for name, each in load_file(path).items()}, moved)
    config = _config(target, weight_files=(str(moved),)).model_copy(update={"seed": 1})
    return _start(target, config, target.cached(_first_start).log.stored)


@checks.add(
    "no-eager-ops",
    rule="with no eager fallback, no op is called outside a graph, in start-up or in serving",
    cause="an op's `pack` or `prepare`, or a model's `load`, calls an op; compute that in NumPy",
)
def no_eager_ops(target: BackendUnderTest) -> str:
    target.runner_backend(target.config())
    if target.capabilities.eager_fallback:
        raise NotClaimed("steps may run eagerly")
    start = target.cached(_first_start)
    calls = ", ".join(dict.fromkeys(start.log.eager_calls))
    require(not calls, "no call outside a graph", f"calls of {calls}")
    if start.error:
        raise start.error
    return f"{pluralize(len(start.log.fingerprints), 'graph')} hold every call"


def _planned_shapes(target: BackendUnderTest, taken_fraction: float) -> dict[str, object]:
    """Plans memory, and reads what the backend adds to a plan with a fraction less of it free."""
    config = target.unsized_config(BASE_FAMILY, gpu_memory_utilization=0.5)
    backend = target.runner_backend(config)
    with closing(backend.create_executor(target.plugins, rank=0)) as runner:
        if not isinstance(runner, ModelRunner):
            raise NotClaimed("the backend replaces the runner")
        runner.load()
        device, shapes = runner.device, dict[str, object]()
        # This comes first, since the ballast counts among the engine's arrays.
        shapes["KV blocks"] = runner.plan_memory().num_blocks
        taken_mib = int(taken_fraction * device.memory().free) // 2**20
        has_ballast = taken_mib and not device.shares_host_memory
        ballast = device.zeros((taken_mib, 2**18), "float32") if has_ballast else None
        shapes["total bytes"] = device.memory().total
        shapes["buckets"] = buckets = sorted(backend.buckets(backend.settings))
        if not device.shares_host_memory and (capturer := backend.create_capturer(device)):
            shapes["bytes for graphs"] = capturer.estimate([*map(body_key, buckets)], 2**20)
        del ballast
        return shapes


@checks.add(
    "stable-shapes",
    rule="the KV cache and the buckets are the same at every start, however much memory is free",
    cause="`MemoryReading.total`, `estimate` or `buckets` is worked out from the free memory",
)
def stable_shapes(target: BackendUnderTest) -> str:
    _require_fingerprints(target)
    target.stop_engine()
    first = _planned_shapes(target, taken_fraction=0)
    gc.collect()
    ballast = np.ones(TEST_ARRAY_BYTES, np.uint8)  # the host has less, too
    second = _planned_shapes(target, taken_fraction=0.1)
    del ballast
    gc.collect()
    for what, value in first.items():
        require(second[what] == value, f"{what}: {value}, as with more memory free", second[what])
    return f"{first['KV blocks']} blocks, with less memory free too"


@checks.add(
    "fingerprints",
    rule="each graph has a fingerprint of its own, and the same one at the next start",
    cause="`Device.fingerprint`, an option or an op's spec holds an address, a time or free "
    "memory; or an op or a layer keeps something from the weights that belongs in its `params`",
)
def fingerprints(target: BackendUnderTest) -> str:
    _require_fingerprints(target)
    first = target.cached(_first_start).log.fingerprints
    distinct = len(set(filter(None, first.values())))
    require(first and distinct == len(first), f"{len(first) or 'some'} fingerprints", distinct)
    second = target.cached(_second_start).log.fingerprints
    changed = sum(second.get(key) != fingerprint for key, fingerprint in first.items())
    require(not changed, "the same fingerprints with other weights", f"{changed} new ones")
    return f"{pluralize(len(first), 'graph')}, in two starts"


@checks.add(
    "cache",
    rule="cached graphs are right for other weights of the same model, and unused for another",
    cause="the weights are compiled into a graph, or a cache is keyed by less than the fingerprint",
)
def cache(target: BackendUnderTest) -> str:
    target.runner_backend(target.config())
    if not target.capabilities.caches_graphs:
        raise NotClaimed("no graphs are kept on disk")
    with case("a first start"):
        target.cached(_first_start).require_right_results()
    with case("a second start, with other weights"):
        (second := target.cached(_second_start)).require_right_results()
    with case("a third start, with the same shapes and another epsilon in the norms"):
        model = _config(target).spec.config | {"rms_norm_eps": 1.0}
        _start(target, _config(target, config=model), second.log.stored).require_right_results()
    return f"{second.log.loaded} of {len(second.log.fingerprints)} graphs deserialised"
