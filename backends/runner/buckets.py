"""Bucket sizes, which steps are padded to so that a few graphs serve them all."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import product

from ferrule.core.contract.backend import Settings
from ferrule.core.contract.graphs import StepShape


def bucket_sizes(capacity: int) -> list[int]:
    """Returns the sizes 1, 2, 4, 8, then the multiples of 16, and last `capacity` itself."""
    return [*(size for size in (1, 2, 4, 8) if size < capacity), *range(16, capacity, 16), capacity]


def full_table_width(settings: Settings) -> int:
    """Returns the number of blocks in the block table of a sequence of the maximum length."""
    return -(-settings.max_model_len // settings.block_size)


def decode_buckets(settings: Settings) -> list[StepShape]:
    """Returns a set of buckets that holds every decode step."""
    width = full_table_width(settings)
    sizes = bucket_sizes(settings.limits.capacity)
    return [StepShape(size, size, width, decode_only=True) for size in sizes]


def edge_steps(
    settings: Settings, buckets: Sequence[StepShape], decodes: bool = True
) -> Iterator[StepShape]:
    """Yields the schedulable steps at and just past each bucket's edges, where a gap would begin.

    `decodes` is false for a pooling model, all of whose sequences are prefills.
    """
    limits = settings.limits
    widths = _edge_sizes((bucket.table_width for bucket in buckets), full_table_width(settings))
    counts = _edge_sizes((bucket.sequences for bucket in buckets), limits.capacity)
    if decodes:
        for count, width in product(counts, widths):
            yield StepShape(count, count, width, decode_only=True)
    if not (decodes and limits.mixed_phases):
        counts = _edge_sizes(counts, min(limits.capacity, limits.max_prefills))
    lengths = _edge_sizes([*counts, *(bucket.tokens for bucket in buckets)], limits.max_tokens)
    for tokens, count, width in product(lengths, counts, widths):
        longest, prompts = width * settings.block_size, min(count, limits.max_prefills)
        if count <= tokens <= prompts * min(longest, settings.max_model_len) + count - prompts:
            yield StepShape(tokens, count, width, decode_only=False)


def _edge_sizes(edges: Iterable[int], limit: int) -> list[int]:
    return sorted(
        {size for edge in (1, limit, *edges) for size in (edge, edge + 1) if size <= limit}
    )
