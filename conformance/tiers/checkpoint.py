"""Checks a real checkpoint (`--model`) against the reference, in its default precision."""

from typing import Any

import numpy as np

from ferrule.conformance.backend_under_test import BackendUnderTest
from ferrule.conformance.check import Checks, NotApplicable
from ferrule.conformance.harness.traffic import greedy
from ferrule.conformance.layer_trace import trace_against_reference
from ferrule.conformance.memory_budget import require_within_budget
from ferrule.core.config import EngineConfig

checks = Checks("checkpoint")

_TOLERANCE_FACTOR = 5
"""A real model's tolerance as a multiple of that of the seeded ones, which have two layers."""


def _config(target: BackendUnderTest, **options: Any) -> EngineConfig:
    real, sizes = target.real_config, target.sizes()
    assert real is not None
    sizes["max_model_len"] = min(sizes["max_model_len"], real.spec.max_length)
    if real.spec.needs_whole_prompts:
        sizes["max_model_len"] = min(sizes["max_model_len"], sizes["max_num_batched_tokens"])
    return real.model_copy(update=sizes | options)


@checks.add(
    "layers",
    rule="in a real model, each op agrees with the reference, given the same inputs",
    cause="the op fails at this model's sizes, or on outliers that random inputs do not have",
)
def layers(target: BackendUnderTest) -> str:
    config = _config(target)
    with target.op_harness(config) as harness:
        length = min(target.profile.pick(5, 40), harness.backend.settings.limits.max_tokens)
        token_ids = np.random.default_rng(0).integers(config.spec.vocab_size, size=length)
        return trace_against_reference(harness, target.plugins, token_ids)


def _engine_config(target: BackendUnderTest) -> EngineConfig:
    return _config(target, num_kv_blocks=None) if target.has_own_memory else _config(target)


@checks.add(
    "engine",
    rule="through the engine and its graphs, a real model gives the reference's logprobs or rows",
    cause="if `checkpoint.layers` passed: a decode kernel or a graph fails at this model's sizes",
)
def engine(target: BackendUnderTest) -> str:
    harness = target.engine(_engine_config(target))
    traffic = target.traffic(harness.config, overlap=harness.settings.overlap)
    traffic.tolerance *= _TOLERANCE_FACTOR
    longest = min(harness.settings.limits.max_tokens + 2, harness.settings.max_model_len - 1)
    params = None if harness.config.spec.pooling else greedy(target.profile.output_tokens)
    traffic.run(target.profile.cases([3], [longest]), params)
    harness.require_no_compilation()
    return traffic.summary()


@checks.add(
    "memory-budget",
    rule="with a real model too, the engine fills its memory budget and no more",
    cause="`GraphCapturer.estimate` does not grow with the model as the graphs do",
)
def memory_budget(target: BackendUnderTest) -> str:
    if not target.has_own_memory:
        raise NotApplicable("the pool is not sized by measuring the device")
    if not _config(target).spec.keeps_kv:
        raise NotApplicable("an encoder has no pool")
    # In the full profile with the backend's own sizes, at which the graphs are largest.
    harness = target.engine(target.profile.pick(_engine_config(target), target.real_config))
    limits = harness.settings.limits
    pool = limits.max_tokens + 2 * limits.capacity * target.prefix_unit
    return require_within_budget(target.traffic(harness.config, pool))
