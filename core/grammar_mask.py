"""Follows a request's grammar inside the engine: its next mask, and where it may stop."""

from ferrule.core.request import Constraint
from ferrule.core.sampling import SamplingParams


class CachedGrammarMask:
    """Holds the mask of tokens that a request's grammar allows next.

    Each mask is computed as soon as the token before it is known, so building a step cannot fail.
    The grammar may end wherever it allows one of the model's EOS tokens. The request's other
    stop tokens end the output only there, and are ordinary text anywhere else.
    """

    def __init__(
        self, constraint: Constraint, params: SamplingParams, eos_token_ids: frozenset[int]
    ) -> None:
        self._constraint = constraint
        self._eos_token_ids = eos_token_ids
        # With no EOS token in the model, nothing tells where the grammar may end.
        stops = params.stop_token_ids if eos_token_ids else ()
        self.conditional_stops = frozenset(stops) - eos_token_ids
        self._stop_bits = _bits(self.conditional_stops) if params.min_tokens else 0
        self._includes_stop = params.include_stop_str_in_output
        self._min_tokens_left = params.min_tokens
        self._compute_mask()

    def allowed_tokens(self) -> bytes:
        return self._mask

    def accept_token(self, token_id: int, is_last: bool) -> bool:
        """Advances the grammar by a sampled token. Returns whether the output stops at it."""
        is_stop = token_id in self.conditional_stops and self._min_tokens_left <= 0
        if is_stop and not self._includes_stop and self.may_end:
            return True
        needs_next_state = is_stop and self._includes_stop  # the text must be whole with it
        if is_last and not needs_next_state:
            return False
        self._constraint.advance(token_id)
        self._min_tokens_left -= 1
        self._compute_mask()
        return needs_next_state and self.may_end

    def _compute_mask(self) -> None:
        self._mask = mask = self._constraint.allowed_tokens()
        ends = self._eos_token_ids
        covered = (end for end in ends if end < 8 * len(mask))
        self.may_end = not ends or any(mask[end // 8] >> end % 8 & 1 for end in covered)
        if self._min_tokens_left > 0 and self._stop_bits and self.may_end:
            others = int.from_bytes(mask, "little") & ~self._stop_bits
            if others & ~_bits(ends):  # else a stop token, as text, is the only way to go on
                self._mask = others.to_bytes(len(mask), "little")


def _bits(token_ids: frozenset[int]) -> int:
    return sum(1 << token_id for token_id in token_ids)
