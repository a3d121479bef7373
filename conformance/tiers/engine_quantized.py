"""Checks that an engine serves a quantized checkpoint, on its own kernels or dequantized."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

from ferrule.backends.runner.backend import RunnerBackend
from ferrule.conformance.backend_under_test import BackendUnderTest, DTypeFlag
from ferrule.conformance.check import Checks, NotClaimed, case
from ferrule.conformance.families import BASE_FAMILY
from ferrule.conformance.harness.traffic import greedy
from ferrule.conformance.schemes import SCHEMES, Scheme
from ferrule.conformance.seeded_checkpoint import write_quantized
from ferrule.conformance.tiers.ops.declared_formats import declared_schemes
from ferrule.core.contract.experts import Experts, RoutedExperts
from ferrule.core.contract.ops import Linear

checks = Checks("engine")

_MOST_SCHEMES = 11
"""The schemes that a model has room for: five in each of two layers, and the embedding's."""


def _accepted(target: BackendUnderTest, family: str, dtype: DTypeFlag) -> list[Scheme]:
    """Returns the schemes for which the family's main op has a kernel."""
    if not isinstance(target.backend, RunnerBackend):
        return []
    with target.op_harness(target.config(dtype=dtype)) as harness:
        kinds: list[Any] = [Linear] if family == BASE_FAMILY else [Experts, RoutedExperts]
        found = (declared_schemes(target, harness, kind).accepted for kind in kinds)
        return list(dict.fromkeys(chain(*found)))


def _serve(
    target: BackendUnderTest, family: str, dtype: DTypeFlag, schemes: Sequence[Scheme]
) -> str:
    profile = target.profile
    sequences = profile.pick(1, target.sizes()["max_num_seqs"])  # one has few graphs to capture
    path = target.folder / f"quantized {family} {dtype} {schemes[0]}.safetensors"
    spec = write_quantized(path, family, schemes, layers=profile.pick(1, 2))
    config = target.config(dtype=dtype, max_num_seqs=sequences).model_copy(update={"spec": spec})
    with case(f"{family} with --dtype {dtype}, in {', '.join(map(str, schemes))}"):
        traffic = target.traffic(config, overlap=target.capabilities.overlap)
        longest = min(traffic.harness.settings.limits.max_tokens + 3, config.max_model_len or 0) - 4
        traffic.run(profile.cases([3], [longest, 1]), greedy(profile.output_tokens))
        traffic.harness.require_no_compilation()
    return f"{family}: {traffic.summary()}"


@checks.add(
    "quantized-checkpoint",
    rule="a checkpoint of mixed formats gives the logprobs of its dequantized weights, with graphs",
    cause="a quantized op is not captured, or keeps a workspace that a graph or a layer shares",
)
def quantized_checkpoint(target: BackendUnderTest) -> str:
    if not target.backend.reads_quantized:
        raise NotClaimed("`reads_quantized` is false")
    details = []
    for family, dtype in target.profile.cases(
        [(BASE_FAMILY, target.main_dtype)], [("mixtral", target.default_dtype)]
    ):
        accepted = _accepted(target, family, dtype)
        if not (accepted or target.capabilities.eager_fallback):  # a start compiles for long
            target.profile.require_full()
        # FP8 inputs need so wide a tolerance that they would hide the other formats' faults.
        exact = [each for each in accepted or SCHEMES if not each.format.fp8_inputs]
        rounded = [each for each in accepted if each.format.fp8_inputs]
        models = [each for each in (exact, rounded) if each]
        for schemes in target.profile.pick(models[:1], models):
            try:
                details.append(_serve(target, family, dtype, _spread(schemes)))
            except NotClaimed:
                if family == BASE_FAMILY:
                    raise
    return "; ".join(details)


def _spread(schemes: Sequence[Scheme]) -> list[Scheme]:
    """Puts one scheme of each type of value first, since a model has only a few matrices."""
    firsts = {each.format.values: each for each in reversed(schemes)}
    return sorted(schemes, key=lambda each: each not in firsts.values())[:_MOST_SCHEMES]
