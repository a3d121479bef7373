"""Logprobs in vLLM's shape, which the Python API and `prompt_logprobs` over HTTP share."""

from dataclasses import dataclass

from ferrule.core.request import TokenLogprobs
from ferrule.frontend.tokenizer import Tokenizer


@dataclass(frozen=True, slots=True)
class Logprob:
    """One token's log probability at one position."""

    logprob: float
    rank: int
    """The token's rank in the vocabulary, where 1 is the likeliest."""
    decoded_token: str


def by_token_id(
    entry: TokenLogprobs, tokenizer: Tokenizer, num_top: int | None = None
) -> dict[int, Logprob]:
    """Maps token ids to logprobs: the position's own token, then the likeliest others in order."""
    found = {entry.token_id: (entry.logprob, entry.rank)}
    top = zip(entry.top_token_ids[:num_top], entry.top_logprobs, strict=False)
    for rank, (token_id, logprob) in enumerate(top, 1):
        found.setdefault(token_id, (logprob, rank))
    return {i: Logprob(*scores, tokenizer.token_label(i)) for i, scores in found.items()}
