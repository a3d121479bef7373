"""With `--model`: a real checkpoint beside the reference, in the precision that users would get."""

from typing import Any

import numpy as np

from ferrule.conformance.budget import require_within_budget
from ferrule.conformance.check import Checks, NotApplicable
from ferrule.conformance.target import Target
from ferrule.conformance.trace import trace_against_reference
from ferrule.conformance.traffic import greedy
from ferrule.core.config import EngineConfig

checks = Checks("checkpoint")

_LOOSER = 5
"""Than the seeded models' tolerance: rounding adds up over tens of layers, and they have two."""


def _config(target: Target, **options: Any) -> EngineConfig:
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
def layers(target: Target) -> str:
    config = _config(target)
    with target.bench(config) as bench:
        length = min(target.profile.pick(5, 40), bench.backend.settings.limits.max_tokens)
        token_ids = np.random.default_rng(0).integers(config.spec.vocab_size, size=length)
        return trace_against_reference(bench, target.plugins, token_ids)


def _served(target: Target) -> EngineConfig:
    return _config(target, num_kv_blocks=None) if target.has_own_memory else _config(target)


@checks.add(
    "engine",
    rule="through the engine and its graphs, a real model gives the reference's logprobs or rows",
    cause="if `checkpoint.layers` passed: a decode kernel or a graph fails at this model's sizes",
)
def engine(target: Target) -> str:
    rig = target.engine(_served(target))
    traffic, profile = target.traffic(rig.config, overlap=rig.settings.overlap), target.profile
    traffic.tolerance *= _LOOSER
    longest = min(rig.settings.limits.max_tokens + 2, rig.settings.max_model_len - 1)
    params = None if rig.config.spec.pooling else greedy(profile.output_tokens)
    traffic.run(profile.cases([3], [longest]), params)
    rig.require_no_compilation()
    return traffic.summary()


@checks.add(
    "memory-budget",
    rule="with a real model too, the engine fills its share of memory and no more",
    cause="`GraphCapturer.estimate` does not grow with the model as the graphs do",
)
def memory_budget(target: Target) -> str:
    if not target.has_own_memory:
        raise NotApplicable("the pool is not sized by measuring the device")
    if not _config(target).spec.keeps_kv:
        raise NotApplicable("an encoder has no pool")
    # In the full profile with the backend's own sizes, at which the graphs are largest.
    rig = target.engine(target.profile.pick(_served(target), target.real_config))
    limits = rig.settings.limits
    pool = limits.max_tokens + 2 * limits.capacity * target.prefix_unit
    return require_within_budget(target.traffic(rig.config, pool))
