"""The records that the scheduler and an executor exchange: immutable, unpadded, no tensors."""

from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from ferrule.core.request import TokenLogprobs
from ferrule.core.sampling import SamplingParams

TokenMasks: TypeAlias = tuple[tuple[int, bytes], ...]


@dataclass(frozen=True, slots=True)
class Admission:
    """A new or resumed request that takes a slot, with all that is needed to fill that slot."""

    request_id: int
    slot: int
    token_ids: tuple[int, ...]
    """The prompt, then whatever was generated before a preemption."""
    num_prompt_tokens: int
    block_ids: tuple[int, ...]
    """The block table, long enough for all of `token_ids`. Empty if there are cache groups."""
    params: SamplingParams
    seed: int
    """The 64-bit seed that, with a token's position, decides that token's sampling noise."""
    stop_token_ids: tuple[int, ...] = ()
    """The tokens that must not be sampled before `params.min_tokens` have been generated."""
    scores_prompt: bool = False
    """Whether the request's prefill chunks must return prompt logprobs."""
    second_segment: int | None = None
    """The position where the second text of a pair begins, and with it the second token type."""


class Row(NamedTuple):
    """The tokens that one request runs in a step: positions `start` to `start + length`."""

    request_id: int
    slot: int
    start: int
    length: int
    new_block_ids: tuple[int, ...] = ()
    """The blocks to append to the request's block table."""


class TableWrite(NamedTuple):
    """New entries, from index `start` on, for a request's block table in one cache group."""

    slot: int
    group: int
    start: int
    block_ids: tuple[int, ...]


class StateMove(NamedTuple):
    """The blocks of recurrent state that a request's row uses, as in `StateMeta`.

    A row with no move reads and writes the target of its request's last one.
    """

    slot: int
    source: int
    target: int
    snapshot: int
    snapshot_length: int


@dataclass(frozen=True, slots=True)
class StepPlan:
    """What the scheduler tells an executor to do in one step.

    Apply `finished` and `preempted`, then `admitted`, then run the rows. A row may read blocks that
    another row of the same step writes, so each layer writes all of a step's keys and values before
    it reads any.
    """

    admitted: tuple[Admission, ...] = ()
    context_chunks: tuple[Row, ...] = ()
    """Prefill chunks with more of their prompt to come. They are not sampled."""
    last_chunks: tuple[Row, ...] = ()
    """Prefill chunks that end their prompt."""
    generation: tuple[Row, ...] = ()
    """Decode rows. Each runs the token its slot sampled last, which may not be on the host yet."""
    preempted: tuple[int, ...] = ()
    finished: tuple[int, ...] = ()
    """The ids of finished requests. Ignore any that hold no slot, as after an interrupted step."""
    token_masks: tuple[tuple[int, bytes], ...] = ()
    """The slot and the bitmask of allowed tokens for each sampled row that has a grammar."""
    masks_follow: bool = False
    """Whether the masks come later: run the model now, and sample in `Executor.sample`."""
    table_writes: tuple[TableWrite, ...] = ()
    """What replaces the blocks in admissions and rows, if the `MemoryPlan` has a `layout`."""
    state_moves: tuple[StateMove, ...] = ()

    @property
    def rows(self) -> tuple[Row, ...]:
        return self.context_chunks + self.last_chunks + self.generation

    @property
    def sampled_rows(self) -> tuple[Row, ...]:
        return self.last_chunks + self.generation


@dataclass(frozen=True, slots=True)
class StepOutput:
    """What a step produced. Logprobs are keyed by request id, for those that asked."""

    token_ids: list[list[int]]
    """The new tokens of each of the plan's `sampled_rows`."""
    logprobs: dict[int, list[TokenLogprobs]] = field(default_factory=dict)
    prompt_logprobs: dict[int, list[TokenLogprobs]] = field(default_factory=dict)
    """The logprobs of the prompt tokens that follow the positions that this step ran."""
    pooled: dict[int, bytes] = field(default_factory=dict)
    """A pooling model's result for each last chunk, as little-endian float32."""
    non_finite: tuple[int, ...] = ()
    """Ids of the requests whose sampled row of logits holds NaN or +inf. They still get a token."""
