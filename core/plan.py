"""The data that crosses the executor boundary: unpadded, immutable, and never a tensor."""

from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from ferrule.core.request import TokenLogprobs
from ferrule.core.sampling import SamplingParams

TokenMasks: TypeAlias = tuple[tuple[int, bytes], ...]


@dataclass(frozen=True, slots=True)
class Admission:
    """A request takes a slot, new or back from preemption. The slot is rebuilt from this alone."""

    request_id: int
    slot: int
    token_ids: tuple[int, ...]
    """The prompt, then whatever was generated before a preemption."""
    num_prompt_tokens: int
    block_ids: tuple[int, ...]
    """Blocks for all of `token_ids`."""
    params: SamplingParams
    seed: int
    """64 bits. With a token's position it decides that token's sampling noise."""
    stop_token_ids: tuple[int, ...] = ()
    """Not to be sampled before `params.min_tokens` tokens are out."""
    scores_prompt: bool = False
    """Whether its chunks owe prompt logprobs."""
    second_segment: int | None = None
    """For a pair of texts: the position from which tokens have the second token type."""


class Row(NamedTuple):
    """One request's share of a step: positions `start` to `start + length`."""

    request_id: int
    slot: int
    start: int
    length: int
    new_block_ids: tuple[int, ...] = ()
    """To be appended to the request's block table."""


@dataclass(frozen=True, slots=True)
class StepPlan:
    """One step. Apply `finished` and `preempted`, then `admitted`, then run the rows.

    A row may read blocks that another row of the same step writes, so each layer writes all of a
    step's keys and values before it reads any.
    """

    admitted: tuple[Admission, ...] = ()
    context_chunks: tuple[Row, ...] = ()
    """Prompt pieces with more to come. Not sampled."""
    last_chunks: tuple[Row, ...] = ()
    generation: tuple[Row, ...] = ()
    """One token each: the one that the slot sampled last, which the host may not have seen yet."""
    preempted: tuple[int, ...] = ()
    finished: tuple[int, ...] = ()
    """After an interrupted step this may name requests that hold no slot. Ignore those."""
    token_masks: tuple[tuple[int, bytes], ...] = ()
    """(slot, `Constraint.allowed_tokens()`) for each constrained row that is sampled."""
    masks_follow: bool = False
    """The masks depend on a step in flight. Run the model now, and sample in `Executor.sample`."""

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
    """Entries for the prompt tokens that follow this step's positions."""
    pooled: dict[int, bytes] = field(default_factory=dict)
    """From a pooling model, which has no new tokens: each last chunk's little-endian float32."""
    non_finite: tuple[int, ...] = ()
    """Ids of the requests whose sampled row of logits holds NaN or +inf. They still get a token."""
