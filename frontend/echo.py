"""Recovers a prompt's text and token offsets, for a completion that echoes its prompt."""

from itertools import accumulate

from ferrule.frontend.detokenizer import IncrementalDetokenizer
from ferrule.frontend.tokenizer import TokenizedPrompt, Tokenizer


def echo_prompt(
    prompt: TokenizedPrompt, tokenizer: Tokenizer, *, skip_special_tokens: bool
) -> tuple[str, list[int]]:
    """Returns the prompt's text, and the offset of each token in it."""
    skip = prompt.text is None and skip_special_tokens
    detokenizer = IncrementalDetokenizer(tokenizer, skip_special_tokens=skip)
    pieces = [detokenizer.add(token_id) for token_id in prompt.token_ids]
    text = "".join(pieces) if prompt.text is None else prompt.text
    *starts, length = accumulate(map(len, pieces), initial=0)
    # Aligned at the end, because a tokenizer may put BOS and a space in front.
    return text, [max(0, start + len(text) - length) for start in starts]
