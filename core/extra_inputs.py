"""What the model reads of a request besides its token ids."""

from dataclasses import astuple, dataclass
from hashlib import blake2b


@dataclass(frozen=True, slots=True)
class ExtraInputs:
    """A request's model inputs other than tokens. They change its KV, so they key its prefixes.

    The scheduler passes this record on and hashes it, and reads none of its fields.
    """

    second_segment: int | None = None
    """For a pair of texts: the position from which tokens have the second token type."""


NO_EXTRA_INPUTS = ExtraInputs()


def root_hash(extra_inputs: ExtraInputs, cache_salt: str | None, kv_epoch: int) -> bytes:
    """The parent hash of a sequence's first block. Only equal roots share cached prefixes."""
    if extra_inputs == NO_EXTRA_INPUTS and cache_salt is None and not kv_epoch:
        return b""
    # Not the blocks' own hash function, or a chosen salt could pose as another's prefix.
    key = ascii((astuple(extra_inputs), cache_salt, kv_epoch))
    return blake2b(key.encode(), digest_size=32).digest()
