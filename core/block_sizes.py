"""The sets of KV block sizes that a backend or an attention op declares to be legal."""

from collections.abc import Sequence

MAX_BLOCK_SIZE = 2**16
ANY_BLOCK_SIZE = range(1, MAX_BLOCK_SIZE + 1)


def nearest_block_size(wanted: int, legal: Sequence[int]) -> int:
    """Returns the smallest legal size that is at least `wanted`, or else the largest."""
    if wanted in legal:
        return wanted
    return min((size for size in legal if size > wanted), default=0) or max(legal)


def describe_block_sizes(legal: Sequence[int]) -> str:
    """Lists the sizes for a message, or names the rule of a long `range`."""
    if not (isinstance(legal, range) and len(legal) > 4):
        return ", ".join(map(str, sorted(legal))) or "none"
    if legal.start == legal.step > 1:
        return f"multiples of {legal.step} up to {legal[-1]}"
    return f"{legal[0]}, {legal[1]}, {legal[2]} ... {legal[-1]}"
