"""A request's model inputs other than its token ids, and how they key the prefix cache."""

from dataclasses import astuple, dataclass
from hashlib import blake2b


@dataclass(frozen=True)
class ExtraInputs:
    """A request's model inputs other than tokens. They change its KV, so they key its prefixes.

    The scheduler reads none of the fields. It hashes them, and copies each to the field of the
    same name in `Admission`.
    """

    second_segment: int | None = None
    """The position where the second text of a pair begins, and with it the second token type."""


NO_EXTRA_INPUTS = ExtraInputs()


def root_hash(extra_inputs: ExtraInputs, cache_salt: str | None, is_recomputed: bool) -> bytes:
    """Returns the parent hash of a sequence's first block. Only equal roots share prefixes."""
    if extra_inputs == NO_EXTRA_INPUTS and cache_salt is None and not is_recomputed:
        return b""
    # Not the blocks' own hash function, or a chosen salt could pose as another's prefix.
    key = ascii((astuple(extra_inputs), cache_salt, is_recomputed))
    return blake2b(key.encode(), digest_size=32).digest()
