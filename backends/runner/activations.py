"""Works out the memory that a step's activations need, by running it or from the model's widths."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from ferrule.backends.runner.buckets import full_table_width
from ferrule.backends.runner.prompt_logprobs import SCORE_TILE_ROWS
from ferrule.core.config import ModelSpec
from ferrule.core.contract.backend import Settings
from ferrule.core.contract.device import Device
from ferrule.core.contract.graphs import StepShape
from ferrule.core.contract.ops import LinearSpec, Op


class ActivationBytes(NamedTuple):
    """The peak bytes of the largest step, and of the largest bucket."""

    step: int
    bucket: int


def measure_activations(
    spec: ModelSpec,
    settings: Settings,
    buckets: Sequence[StepShape],
    device: Device[Any],
    dummy_run: Callable[[StepShape], None],
) -> ActivationBytes:
    """Runs the largest step and the largest buckets eagerly, and reads the device's peaks."""

    def peak_of(shape: StepShape) -> int:
        device.memory()  # starts a new peak
        dummy_run(shape)
        reading = device.memory()
        return reading.peak - reading.held

    limits, width = settings.limits, full_table_width(settings)
    step = peak_of(StepShape(limits.max_tokens, limits.capacity, width, decode_only=False))
    if spec.keeps_kv:  # libraries set up other kernels and buffers for few rows
        peak_of(StepShape(1, 1, width, decode_only=spec.pooling is None))
    largest = {buckets[-1], max(buckets, key=lambda each: each.sequences)} if buckets else ()
    return ActivationBytes(step, max(map(peak_of, largest), default=0))


def estimate_activations(
    spec: ModelSpec, settings: Settings, hidden_size: int, ops: Iterable[Op[Any, Any]]
) -> ActivationBytes:
    """Estimates the activations of the largest step, in float32, for a device that cannot run it.

    A layer holds a few hidden states, and its widest product three times: as it is, activated, and
    in a buffer of the compiler's. Sampling holds up to eight copies of the logits.
    """
    widths = [4 * hidden_size]
    for each in (getattr(op.spec, "mlp", op.spec) for op in ops):  # a fused block has one inside
        if isinstance(each, LinearSpec) and not each.logits:
            widths.append(sum(each.out_features))
        widths.append(2 * getattr(each, "intermediate_size", 0) * getattr(each, "top_k", 1))
    layer = settings.limits.max_tokens * (4 * hidden_size + 3 * max(widths))
    logit_rows = 0 if spec.pooling else max(settings.limits.capacity, SCORE_TILE_ROWS)
    total = 4 * (layer + 8 * logit_rows * spec.vocab_size)
    return ActivationBytes(total, total)
