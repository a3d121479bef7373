"""Plans the steps of the self-check's sequences, within the backend's limits."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ferrule.backends.runner.self_check.harness import Harness
from ferrule.core.contract.device import HostArray
from ferrule.core.contract.graphs import StepShape
from ferrule.core.limits import StepLimits

_LAST_CHUNK = 5


class Span(NamedTuple):
    """The positions that a step has of one sequence."""

    sequence: int
    start: int
    end: int


def plan_steps(lengths: Sequence[int], limits: StepLimits) -> Iterator[tuple[list[Span], bool]]:
    """Yields each step's spans, and whether it only decodes. Every sequence ends in two decodes."""
    prompts, alignment = [length - 2 for length in lengths], limits.chunk_alignment
    chunk = limits.max_tokens - limits.max_tokens % alignment
    tail = max(0, prompts[0] - _LAST_CHUNK) // alignment * alignment
    for sequence, end in enumerate([tail, *prompts[1:]]):
        for start in range(0, end, chunk):
            yield [Span(sequence, start, min(start + chunk, end))], False

    def decoded(sequences: range, offset: int) -> list[Span]:
        return [
            Span(each, prompts[each] + offset, prompts[each] + offset + 1) for each in sequences
        ]

    last, others = Span(0, tail, prompts[0]), decoded(range(1, len(lengths)), 0)
    if limits.mixed_phases and last.end - last.start + len(others) <= limits.max_tokens:
        yield [last, *others], False
        yield decoded(range(1), 0), True
    else:
        for start in range(last.start, last.end, chunk):
            yield [Span(0, start, min(start + chunk, last.end))], False
        yield decoded(range(len(lengths)), 0), True
    yield decoded(range(len(lengths)), 1), True


def padded(harness: Harness, shape: StepShape) -> StepShape:
    """Adds a padding row, as graphs have; or pads to a bucket, if only buckets may run."""
    backend, limits = harness.backend, harness.backend.settings.limits
    if not backend.capabilities().eager_fallback:
        return backend.select(sorted(backend.buckets(backend.settings)), shape) or shape
    sequences = min(shape.sequences + 1, limits.capacity)
    tokens = sequences if shape.decode_only else min(shape.tokens + 1, limits.max_tokens)
    return StepShape(tokens, sequences, shape.table_width, shape.decode_only)


def live_and_padding(out: HostArray, live: int) -> list[HostArray]:
    """Returns the live rows, and whether the padding is finite, which is all that it must be."""
    return [out[:live], np.isfinite(out[live:].astype(np.float32)).astype(np.int32)]
