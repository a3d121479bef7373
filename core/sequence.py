"""The scheduler's record of one live request."""

from array import array
from hashlib import blake2b

from ferrule.core.block_pool import hash_block
from ferrule.core.constraint import CachedGrammarMask
from ferrule.core.plan import Admission
from ferrule.core.request import FinishReason, Request, RequestUpdate, TokenLogprobs
from ferrule.core.sampling import SamplingParams

_NO_STOPS: frozenset[int] = frozenset()


class Sequence:
    """A request's tokens, its progress through them, and what it holds."""

    # A step visits thousands of these, and its time goes to the cache lines that they take.
    __slots__ = (
        "_block_hashes",
        "_root_hash",
        "admitted_at",
        "block_ids",
        "constraint",
        "drops_output",
        "ended",
        "generation_end",
        "group",
        "is_generating",
        "max_length",
        "num_borrowed_blocks",
        "num_cached_tokens",
        "num_prompt_tokens",
        "num_published_blocks",
        "num_scheduled_tokens",
        "params",
        "prefill_length",
        "priority",
        "prompt_logprobs",
        "rank",
        "request_id",
        "second_segment",
        "seed",
        "slot",
        "steps_in_flight",
        "stop_token_ids",
        "token_ids",
        "trusts_cache",
    )

    def __init__(
        self,
        request: Request,
        *,
        arrival: int,
        seed: int,
        max_model_len: int,
        eos_token_ids: frozenset[int] = _NO_STOPS,
        constraint: CachedGrammarMask | None = None,
        short_context: int | None = None,
    ) -> None:
        params = request.params or SamplingParams(max_tokens=0)
        self.request_id = request.request_id
        self.params = params
        self.priority = request.priority
        self.rank = (request.priority, arrival)
        first_sample = request.request_id - request.sample_index
        self.group = (self.priority, first_sample if request.group_id is None else request.group_id)
        self.seed = seed
        self.second_segment = request.extra_inputs.second_segment
        self.constraint = constraint
        self.stop_token_ids = _NO_STOPS if params.ignore_eos else eos_token_ids
        if params.stop_token_ids:  # the others share one set
            self.stop_token_ids = self.stop_token_ids.union(params.stop_token_ids)
            if constraint is not None:
                self.stop_token_ids -= constraint.conditional_stops

        # Only those that have reached the host. The garbage collector would walk through a list.
        self.token_ids = array("i", request.prompt_token_ids)
        self.num_prompt_tokens = len(self.token_ids)
        room = max_model_len if params.max_tokens is None else params.max_tokens
        self.max_length = min(self.num_prompt_tokens + room, max_model_len)
        self.num_cached_tokens = 0
        self.ended = False
        self.trusts_cache = True

        # Set anew at each admission.
        self.slot: int | None = None
        self.admitted_at = 0
        self.drops_output = False  # it has ended or must start again, once no step is in flight
        self.block_ids: list[int] = []
        self.num_borrowed_blocks = 0  # the leading ones, from the prefix cache
        self.num_published_blocks = 0
        self.num_scheduled_tokens = 0  # their KV is written, or will be by a step in flight
        self.prefill_length = 0
        self.is_generating = False  # its next row is a token that it sampled
        self.steps_in_flight = 0
        self.prompt_logprobs: list[TokenLogprobs] | None = None  # until the first update takes them

        self._block_hashes: list[bytes] = []
        # Not the blocks' own hash function, or a chosen salt could pose as another's prefix.
        salt = request.cache_salt
        self._root_hash = b"" if salt is None else blake2b(salt.encode(), digest_size=32).digest()
        self.generation_end = min(self.max_length - 1, short_context or self.max_length)
        """No token from this position on is run as generation."""
        if short_context is not None and self.num_prompt_tokens > short_context:
            self.leave_short_context()

    def leave_short_context(self) -> None:
        """Its KV will have other rope angles, and so is no prefix of a short sequence's."""
        self.generation_end = self.max_length - 1
        self._root_hash = blake2b(self._root_hash, digest_size=32, person=b"long").digest()
        self._block_hashes = []

    @property
    def has_output(self) -> bool:
        return len(self.token_ids) > self.num_prompt_tokens

    @property
    def scores_prompt(self) -> bool:
        return self.params.prompt_logprobs is not None and not self.has_output

    @property
    def num_own_blocks(self) -> int:
        return len(self.block_ids) - self.num_borrowed_blocks

    def block_hash(self, index: int, block_size: int) -> bytes:
        hashes = self._block_hashes
        while len(hashes) <= index:
            start = len(hashes) * block_size
            parent = hashes[-1] if hashes else self._root_hash
            hashes.append(hash_block(parent, self.token_ids[start : start + block_size]))
        return hashes[index]

    def admit(self, slot: int, block_ids: list[int], num_cached: int, block_size: int) -> Admission:
        """The first `num_cached` of the blocks come from the prefix cache."""
        num_cached_tokens = num_cached * block_size
        if self.prefill_length == 0:
            self.num_cached_tokens = num_cached_tokens
        self.slot = slot
        self.drops_output = False
        self.block_ids = block_ids
        self.num_borrowed_blocks = num_cached
        self.num_published_blocks = 0
        self.num_scheduled_tokens = num_cached_tokens
        self.prefill_length = len(self.token_ids)
        self.is_generating = False
        self.prompt_logprobs = [] if self.scores_prompt else None
        return Admission(
            request_id=self.request_id,
            slot=slot,
            token_ids=tuple(self.token_ids),
            num_prompt_tokens=self.num_prompt_tokens,
            block_ids=tuple(block_ids),
            params=self.params,
            seed=self.seed,
            stop_token_ids=tuple(self.stop_token_ids),
            scores_prompt=self.scores_prompt,
            second_segment=self.second_segment,
        )

    def distrust_cache(self) -> None:
        """Run no further row, and after the next admission compute every position."""
        self.trusts_cache, self.drops_output, self.is_generating = False, True, False
        self.prefill_length = self.num_scheduled_tokens

    def extend(self, token_ids: list[int], logprobs: list[TokenLogprobs] | None) -> RequestUpdate:
        """Take sampled tokens, up to the one that ends the request."""
        prompt_logprobs, self.prompt_logprobs = self.prompt_logprobs, None
        room = self.max_length - len(self.token_ids)
        taken = 0
        reason: FinishReason | None = None if room else "length"
        error = None
        constraint = self.constraint
        is_mid_grammar = constraint is not None and not constraint.may_end
        for token_id in token_ids if room else ():
            self.token_ids.append(token_id)
            taken += 1
            if token_id in self.stop_token_ids:
                reason = "stop"
            elif constraint is not None:
                try:
                    reason = "stop" if constraint.take(token_id, taken == room) else None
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
