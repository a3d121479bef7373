"""The ops that sample tokens, compute logprobs, and keep each slot's state on the device."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Generic, NamedTuple

from ferrule.core.contract.device import A
from ferrule.core.contract.ops import Op


class SlotState(NamedTuple, Generic[A]):
    """The sampler's device state: a row for each request slot, and a last one for padding."""

    last_tokens: A
    """The token that each slot sampled last, int32 `[slots]`."""
    history: A
    """Token counts for the penalties, int32 `[slots, vocab]`.

    An entry is twice the token's count in the output, plus 1 if it is in the prompt. A row is stale
    unless the slot's request has a penalty.
    """
    bias: A
    """The logit bias, float32 `[slots, vocab]`, with -inf where a token is banned.

    A row is stale unless `SamplingRows.biased` is set for it.
    """


class SamplingRows(NamedTuple, Generic[A]):
    """The sampling settings for each row of logits. Each is float32 `[rows]` unless it says so."""

    slots: A
    """The row's slot in `SlotState`, int32."""
    noise_keys: A
    """The key of the row's noise, int32 `[rows, 2]`, from its seed and the token's position."""
    biased: A
    """Whether to add the slot's `bias`, as int32 1 or 0."""
    repetition_penalty: A
    frequency_penalty: A
    presence_penalty: A
    temperature: A
    """The temperature. 0 is greedy: the best token after bias and penalties, lowest id in a tie."""
    top_k: A
    """The number of tokens kept, int32, from 1 to the vocabulary size, which turns top-k off."""
    top_p: A
    min_p: A


class Sampler(Op[int, A]):
    """Samples a token for each row and records it in the row's slot. The spec is the vocab size.

    Bias, the repetition, frequency and presence penalties, temperature, top-k, top-p and min-p
    apply in that order. A filter keeps all tokens that tie at its threshold.

    The draw is a Gumbel argmax with no random state. Of the tokens left, the one with the largest
    `probability / -log(1 - u)` wins, where for token `t`
    `u = (mix(mix(t ^ key[0]) + key[1]) + 0.5) / 2**32` and `mix` is MurmurHash3's 32-bit finaliser.
    So a seed gives the same tokens on every device, near-ties aside.
    """

    kind = "sampler"

    @abstractmethod
    def __call__(
        self, logits: A, rows: SamplingRows[A], state: SlotState[A]
    ) -> tuple[A, SlotState[A]]:
        """Returns int32 `[rows]` token ids, valid even for NaN logits, and the updated state."""


@dataclass(frozen=True, slots=True)
class LogprobsSpec:
    """The vocabulary size, and the most top logprobs that a row may ask for."""

    vocab_size: int
    max_top: int


class LogprobRows(NamedTuple, Generic[A]):
    """The result of `Logprobs`, with one entry for each row of logits."""

    logprobs: A
    """The target token's logprob, float32 `[rows]`."""
    ranks: A
    """The target token's rank, int32 `[rows]`: 1 plus the number of likelier tokens."""
    top_token_ids: A
    """The likeliest tokens in descending order, int32 `[rows, max_top]`."""
    top_logprobs: A
    """The logprobs of `top_token_ids`, float32 `[rows, max_top]`.

    A target among them must have the same bits here as in `logprobs`.
    """


class Logprobs(Op[LogprobsSpec, A]):
    """Computes the logprob of a target token in each row of logits, and lists the top tokens.

    A row that holds NaN or +inf must get a non-finite `logprobs`, whatever its target. The runner
    scores every sampled token, and fails the request when it sees one.
    """

    kind = "logprobs"

    @abstractmethod
    def __call__(self, logits: A, targets: A, top_counts: A) -> LogprobRows[A]:
        """Scores `targets`, int32 `[rows]`, against `logits`, `[rows, vocab]`.

        The caller reads only a row's first `top_counts[row]` top entries, and nothing at all of a
        row whose count is -1.
        """


class FillTokens(Op[None, A]):
    """Replaces each negative id, `-1 - slot`, with the token that the slot sampled last."""

    kind = "fill_tokens"

    @abstractmethod
    def __call__(self, token_ids: A, last_tokens: A) -> A: ...


class PutRow(Op[None, A]):
    """Sets `table[index[0]] = row` in a table of `SlotState`, and returns the table."""

    kind = "put_row"

    @abstractmethod
    def __call__(self, table: A, index: A, row: A) -> A: ...
