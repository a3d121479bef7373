"""A request's constraint as the scheduler follows it: its masks, and where a stop token counts."""

from ferrule.core.request import Constraint
from ferrule.core.sampling import SamplingParams


class CachedGrammarMask:
    """Makes each mask as soon as its token is known, so that drafting a step cannot fail.

    The constraint may end wherever it allows one of the model's end tokens. The request's other
    stop tokens end the output only there, and are ordinary text anywhere else.
    """

    def __init__(
        self, constraint: Constraint, params: SamplingParams, eos_token_ids: frozenset[int]
    ) -> None:
        self._constraint = constraint
        self._eos_token_ids = eos_token_ids
        # With no end token in the model, nothing tells where the constraint may end.
        stops = params.stop_token_ids if eos_token_ids else ()
        self.conditional_stops = frozenset(stops) - eos_token_ids
        self._stop_bits = _bits(self.conditional_stops) if params.min_tokens else 0
        self._keeps_stop = params.include_stop_str_in_output
        self._tokens_owed = params.min_tokens
        self._make_mask()

    def allowed_tokens(self) -> bytes:
        return self._mask

    def take(self, token_id: int, is_last: bool) -> bool:
        """Follow a sampled token. True if it is a stop token that ends the output here."""
        is_stop = token_id in self.conditional_stops and self._tokens_owed <= 0
        if is_stop and not self._keeps_stop and self.may_end:
            return True
        needs_next_state = is_stop and self._keeps_stop  # the text must be whole with it
        if is_last and not needs_next_state:
            return False
        self._constraint.advance(token_id)
        self._tokens_owed -= 1
        self._make_mask()
        return needs_next_state and self.may_end

    def _make_mask(self) -> None:
        self._mask = mask = self._constraint.allowed_tokens()
        ends = self._eos_token_ids
        covered = (end for end in ends if end < 8 * len(mask))
        self.may_end = not ends or any(mask[end // 8] >> end % 8 & 1 for end in covered)
        if self._tokens_owed > 0 and self._stop_bits and self.may_end:
            others = int.from_bytes(mask, "little") & ~self._stop_bits
            if others & ~_bits(ends):  # else a stop token, as text, is the only way to go on
                self._mask = others.to_bytes(len(mask), "little")


def _bits(token_ids: frozenset[int]) -> int:
    return sum(1 << token_id for token_id in token_ids)
