"""Bucket sizes, which steps are padded to so that a few graphs serve them all."""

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
