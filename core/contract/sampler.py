"""The ops that choose tokens and keep each request slot's state on the device."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Generic, NamedTuple

from ferrule.core.contract.device import A
from ferrule.core.contract.ops import Op


class SlotState(NamedTuple, Generic[A]):
    """A row for each request slot, and a last one that padding rows use."""

    last_tokens: A
    """int32 [slots]."""
    history: A
    """int32 [slots, vocab]: twice a token's count in the output, plus 1 if it is in the prompt.

    Stale unless the slot's request has a penalty.
    """
    bias: A
    """float32 [slots, vocab], -inf where a token is banned. Stale unless the row is `biased`."""


class SamplingRows(NamedTuple, Generic[A]):
    """One entry for each row of logits."""

    slots: A
    """int32."""
    noise_keys: A
    """int32 [rows, 2], made from the request's seed and the token's position."""
    biased: A
    """int32: 1 to add the slot's `bias`."""
    repetition_penalty: A
    frequency_penalty: A
    presence_penalty: A
    temperature: A
    """0 is greedy: the likeliest token after bias and penalties, the lowest id in a tie."""
    top_k: A
    """int32, from 1 to the vocabulary's size, which turns it off."""
    top_p: A
    min_p: A


class Sampler(Op[int, A]):
    """Samples a token for each row and records it in the row's slot. The spec is the vocabulary.

    Bias, repetition, frequency and presence penalties, temperature, top-k, top-p and min-p apply
    in that order; a filter keeps all tokens that tie at its edge. The draw has no random state: of
    the tokens left, the largest `probability / -log(1 - u)` wins, where for token `t`
    `u = (mix(mix(t ^ key[0]) + key[1]) + 0.5) / 2**32` and `mix` is MurmurHash3's 32-bit
    finaliser. So a seed gives the same tokens on every device, near-ties aside.
    """

    kind = "sampler"

    @abstractmethod
    def __call__(
        self, logits: A, rows: SamplingRows[A], state: SlotState[A]
    ) -> tuple[A, SlotState[A]]:
        """Returns int32 `[rows]` token ids, valid even for NaN logits, and the state."""


@dataclass(frozen=True, slots=True)
class LogprobsSpec:
    vocab_size: int
    max_top: int


class LogprobRows(NamedTuple, Generic[A]):
    logprobs: A
    """float32 [rows], of the target tokens."""
    ranks: A
    """int32 [rows]: 1 plus the number of likelier tokens."""
    top_token_ids: A
    """int32 [rows, max_top], likeliest first."""
    top_logprobs: A
    """float32 [rows, max_top]. A target among them has the same bits as in `logprobs`."""


class Logprobs(Op[LogprobsSpec, A]):
    """Scores a target token in each row of logits, and lists the likeliest tokens.

    A row that holds NaN or +inf must get a non-finite `logprobs`, whatever its target. The runner
    scores every sampled token, and fails a request by that sign.
    """

    kind = "logprobs"

    @abstractmethod
    def __call__(self, logits: A, targets: A, top_counts: A) -> LogprobRows[A]:
        """Only `top_counts[row]` top entries are read, and nothing of a row whose count is -1."""


class FillTokens(Op[None, A]):
    """Replaces each negative id, `-1 - slot`, with the token that the slot sampled last."""

    kind = "fill_tokens"

    @abstractmethod
    def __call__(self, token_ids: A, last_tokens: A) -> A: ...


class PutRow(Op[None, A]):
    """`table[index[0]] = row`, for a table of `SlotState`. Returns the table."""

    kind = "put_row"

    @abstractmethod
    def __call__(self, table: A, index: A, row: A) -> A: ...
