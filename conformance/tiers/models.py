"""Checks a plugin's own model classes and fused blocks, on each family in which they serve."""

from contextlib import suppress

from ferrule.conformance.backend_under_test import BackendUnderTest
from ferrule.conformance.check import Checks, NotApplicable, NotClaimed, Refused, case
from ferrule.conformance.families import FAMILIES
from ferrule.conformance.harness.traffic import greedy
from ferrule.core.config import EngineConfig
from ferrule.core.contract.block import DecoderBlock
from ferrule.core.errors import BackendError, ModelError

checks = Checks("models")


@checks.add(
    "fused-blocks",
    rule="each family whose blocks a `DecoderBlock` op takes gives the reference's results",
    cause="a residual, a norm's weight or the KV write is wrong, or `extras` lists a feature that "
    "the op ignores",
)
def fused_blocks(target: BackendUnderTest) -> str:
    backend = target.runner_backend(_config(target, "llama"))
    if not any(op.kind == DecoderBlock.kind for op in target.plugins.ops(backend)):
        raise NotApplicable("the device has no decoder_block op")
    families = [family for family in FAMILIES if _is_fused(target, _config(target, family))]
    return _serve(target, dict.fromkeys(families, "fused"))


@checks.add(
    "replacements",
    rule="a plugin's class for a built-in architecture gives the reference's results",
    cause="its own layer reads the wrong tensor, drops a residual or a setting of the config, or "
    "computes outside an op, which a graph does not record",
)
def replacements(target: BackendUnderTest) -> str:
    classes = {}
    for name, family in FAMILIES.items():
        backend = target.runner_backend(_config(target, name))
        used = target.plugins.model_offers(family.architecture, backend)[0]
        if not used.is_built_in:
            classes[name] = used.model.__name__
    if not classes:
        raise NotApplicable("no plugin replaces a built-in model on this device")
    return _serve(target, classes)


def _config(target: BackendUnderTest, family: str) -> EngineConfig:
    """Returns a config in the finest dtype, which shows faults best and is not quantised."""
    config = target.config(family, dtype=target.dtypes[0])
    if not config.spec.needs_whole_prompts:
        return config
    return config.model_copy(update={"max_model_len": config.max_num_batched_tokens})


def _is_fused(target: BackendUnderTest, config: EngineConfig) -> bool:
    with target.op_harness(config) as harness, suppress(BackendError, ModelError, Refused):
        model = target.plugins.model(config.spec.architecture, harness.backend)
        model(config.spec, harness.ops, harness.backend.settings)
        return any(op.kind == DecoderBlock.kind for op in harness.ops.chosen)
    return False


def _serve(target: BackendUnderTest, families: dict[str, str]) -> str:
    """Serves each family, with graphs. `families` says what is special about each."""
    served, refusals = [], []
    for family, special in families.items():
        try:
            with case(f"{family} ({special})"):
                _serve_one(target, _config(target, family))
            served.append(family)
        except NotClaimed as refusal:
            refusals.append(f"{family} is refused: {refusal}")
    if not served:
        raise NotClaimed("; ".join(refusals) or "the op refuses every family")
    return "; ".join([", ".join(served), *refusals])


def _serve_one(target: BackendUnderTest, config: EngineConfig) -> None:
    """Runs a short prompt and a chunked one, then one that shares the second's first blocks."""
    traffic = target.traffic(config)
    settings, count = traffic.harness.settings, target.profile.output_tokens
    params = None if config.spec.pooling else greedy(count)
    longest = min(settings.limits.max_tokens + 3, settings.max_model_len - count)
    _, chunked = traffic.run([2, longest], params)
    traffic.run([chunked.prompt[: target.prefix_unit + 1]], params)
