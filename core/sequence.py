"""The scheduler's record of one live request."""

from array import array

from ferrule.core.block_pool import hash_block
from ferrule.core.extra_inputs import root_hash
from ferrule.core.grammar_mask import CachedGrammarMask
from ferrule.core.plan import Admission
from ferrule.core.request import FinishReason, Request, RequestUpdate, TokenLogprobs
from ferrule.core.sampling import SamplingParams
from ferrule.core.thinking_budget import ThinkingTracker

_NO_STOPS: frozenset[int] = frozenset()
_NO_SAMPLING = SamplingParams(max_tokens=0)
"""Placeholder sampling settings for a pooling request, since `Admission.params` is never None."""


class Sequence:
    """A request inside the engine: its tokens, its progress, and the slot that it holds.

    A sequence that grows past `recompute_after` tokens has all of its KV computed anew.
    """

    # `__slots__` keeps these small: a step visits thousands, and is bound by CPU cache misses.
    __slots__ = (
        "_block_hashes",
        "_cache_salt",
        "_root_hash",
        "admitted_at",
        "decode_end",
        "discards_output",
        "extra_inputs",
        "grammar_mask",
        "group",
        "is_decoding",
        "is_finished",
        "max_length",
        "may_call_tools",
        "may_have_mask",
        "num_cached_tokens",
        "num_computed_tokens",
        "num_hashed_blocks",
        "num_hit_blocks",
        "num_own_blocks",
        "num_prompt_tokens",
        "params",
        "prefill_length",
        "priority",
        "prompt_logprobs",
        "request_id",
        "seed",
        "skips_prefix_cache",
        "slot",
        "sort_key",
        "steps_in_flight",
        "stop_token_ids",
        "thinking",
        "token_ids",
    )

    def __init__(
        self,
        request: Request,
        *,
        arrival: int,
        seed: int,
        max_model_len: int,
        eos_token_ids: frozenset[int] = _NO_STOPS,
        grammar_mask: CachedGrammarMask | None = None,
        thinking: ThinkingTracker | None = None,
        recompute_after: int | None = None,
    ) -> None:
        self.request_id = request.request_id
        self.params = params = request.params
        self.extra_inputs = request.extra_inputs
        self.may_call_tools = request.may_call_tools
        self.priority = request.priority
        self.sort_key = (request.priority, arrival)
        first_sample = request.request_id - request.sample_index
        self.group = (self.priority, first_sample if request.group_id is None else request.group_id)
        self.seed = seed
        self.grammar_mask = grammar_mask
        self.thinking = thinking
        self.may_have_mask = grammar_mask is not None or (
            thinking is not None and thinking.may_mask
        )
        """Whether a step that is planned now may have to mask this sequence's tokens."""

        # The tokens that have reached the host. The garbage collector would walk through a list.
        self.token_ids = array("i", request.prompt_token_ids)
        self.num_prompt_tokens = self.max_length = len(self.token_ids)
        self.stop_token_ids = _NO_STOPS
        if params is not None:
            max_tokens = max_model_len if params.max_tokens is None else params.max_tokens
            self.max_length = min(self.num_prompt_tokens + max_tokens, max_model_len)
            self.stop_token_ids = _stop_token_ids(params, eos_token_ids, grammar_mask)
        self.num_cached_tokens = 0  # the prefix cache's hit at the first admission
        self.is_finished = False
        self.skips_prefix_cache = False
        self.steps_in_flight = 0

        # Set by the KV cache manager at each admission.
        self.slot: int | None = None
        self.num_hit_blocks = 0  # the leading blocks that came from the prefix cache
        self.num_own_blocks = 0  # the blocks after those, with any that a window has freed
        self.num_hashed_blocks = 0  # the leading blocks that have been added to the cache

        # Set by the scheduler at each admission.
        self.admitted_at = 0
        self.num_computed_tokens = 0  # their KV is written, or will be by a step in flight
        self.prefill_length = 0
        self.is_decoding = False  # its next input is a token that it sampled
        self.discards_output = False  # it is finished or must restart, and waits for its steps
        self.prompt_logprobs: list[TokenLogprobs] | None = None  # until the first update takes them

        self._cache_salt = request.cache_salt
        self._root_hash = root_hash(self.extra_inputs, self._cache_salt, is_recomputed=False)
        self._block_hashes: list[bytes] = []
        self.decode_end = min(self.max_length - 1, recompute_after or self.max_length)
        """The first position that is not decoded: the sequence ends or is recomputed there."""
        if recompute_after is not None and self.num_prompt_tokens > recompute_after:
            self.invalidate_kv()

    @property
    def scores_prompt(self) -> bool:
        """Whether prompt logprobs are asked for and have not been returned yet."""
        has_output = len(self.token_ids) > self.num_prompt_tokens
        return not (self.params is None or self.params.prompt_logprobs is None or has_output)

    def allowed_tokens(self) -> bytes | None:
        """Returns the mask of the next token, or None if it has none."""
        mask = None if self.grammar_mask is None else self.grammar_mask.allowed_tokens()
        return mask if self.thinking is None else self.thinking.allowed_tokens(mask)

    def block_hash(self, index: int, block_size: int) -> bytes:
        hashes = self._block_hashes
        while len(hashes) <= index:
            start = len(hashes) * block_size
            parent = hashes[-1] if hashes else self._root_hash
            hashes.append(hash_block(parent, self.token_ids[start : start + block_size]))
        return hashes[index]

    def start_prefill(self, num_cached_tokens: int, block_ids: tuple[int, ...]) -> Admission:
        """Resets the progress of a sequence that has just been given its slot and blocks."""
        assert self.slot is not None
        if self.prefill_length == 0:
            self.num_cached_tokens = num_cached_tokens
        self.num_computed_tokens = num_cached_tokens
        self.prefill_length = len(self.token_ids)
        self.is_decoding = self.discards_output = False
        self.prompt_logprobs = [] if self.scores_prompt else None
        return Admission(
            request_id=self.request_id,
            slot=self.slot,
            token_ids=tuple(self.token_ids),
            num_prompt_tokens=self.num_prompt_tokens,
            block_ids=block_ids,
            params=self.params or _NO_SAMPLING,
            seed=self.seed,
            stop_token_ids=tuple(self.stop_token_ids),
            scores_prompt=self.scores_prompt,
            **vars(self.extra_inputs),
        )

    def invalidate_kv(self) -> None:
        """Gives a sequence past `recompute_after` new block hashes, so that its KV is redone."""
        self.decode_end = self.max_length - 1
        self._root_hash = root_hash(self.extra_inputs, self._cache_salt, is_recomputed=True)
        self._block_hashes = []

    def restart_without_prefix_cache(self) -> None:
        """Stops scheduling the sequence, and makes its next admission compute every position."""
        self.skips_prefix_cache, self.discards_output, self.is_decoding = True, True, False
        self.prefill_length = self.num_computed_tokens

    def append_output(
        self, token_ids: list[int], logprobs: list[TokenLogprobs] | None
    ) -> RequestUpdate:
        """Appends sampled tokens, up to the one that ends the request, and returns the update."""
        prompt_logprobs, self.prompt_logprobs = self.prompt_logprobs, None
        room = self.max_length - len(self.token_ids)
        taken = 0
        reason: FinishReason | None = None if room else "length"
        error = None
        mask = self.grammar_mask
        is_mid_grammar = mask is not None and not mask.may_end
        for token_id in token_ids if room else ():
            self.token_ids.append(token_id)
            taken += 1
            if self.thinking is not None:
                self.thinking.accept_token(token_id)
                self.may_have_mask = mask is not None or self.thinking.may_mask
            if token_id in self.stop_token_ids:
                reason = "stop"
            elif mask is not None:
                try:
                    reason = "stop" if mask.accept_token(token_id, taken == room) else None
                except Exception as cause:
                    reason, error = "error", str(cause) or type(cause).__name__
            if reason is None and taken == room:
                reason = "length"
            if reason is not None:
                break
        return RequestUpdate(  # keywords would add a tenth to the host's time for a step
            self.request_id,
            token_ids if taken == len(token_ids) else token_ids[:taken],
            reason,
            self.num_cached_tokens,
            None if logprobs is None else logprobs[:taken],
            prompt_logprobs,
            error,
            None,
            None,
            is_mid_grammar,
        )


def _stop_token_ids(
    params: SamplingParams, eos_token_ids: frozenset[int], mask: CachedGrammarMask | None
) -> frozenset[int]:
    """Returns the tokens that end the output wherever they are sampled."""
    stops = _NO_STOPS if params.ignore_eos else eos_token_ids
    if not params.stop_token_ids:  # most sequences then share one set
        return stops
    return stops.union(params.stop_token_ids) - (mask.conditional_stops if mask else _NO_STOPS)
