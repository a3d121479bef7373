"""Describes a request's thinking budget to the engine, in the markers of the model's reasoning."""

import re

from ferrule.core.thinking_budget import Marker, ThinkingBudget
from ferrule.frontend.chat.parser_config import ParserConfig
from ferrule.frontend.chat.response_structure import ResponseStructure
from ferrule.frontend.tokenizer import TokenizedPrompt, Tokenizer
from ferrule.frontend.tool_formats import ThinkTags

_OTHER_HARMONY_ENDS = ("<|start|>", "<|channel|>final", "<|channel|>commentary")
"""The next message ends the reasoning, even if the model leaves out `<|end|>`."""


def chat_budget(
    num_tokens: int, structure: ResponseStructure, tokenizer: Tokenizer
) -> ThinkingBudget | None:
    """Returns the budget of a chat's reply, or None if the reply cannot reason."""
    if structure.reasoning == "never" and not structure.may_resume_reasoning:
        return None

    def marker(tag: str) -> Marker:
        tokens = tokenizer.control_tokens_in(tag)
        pieces = re.split(f"({'|'.join(map(re.escape, tokens)) or '$'})", tag)
        return tuple(tokens.get(piece, piece) for piece in pieces if piece)

    tags = structure.think_tags
    start, ending = (
        tokenizer.encode(text, add_special_tokens=False).token_ids
        for text in (tags.start, structure.reasoning_end)
    )
    # A start that is spelled out begins with a token that an answer may need, such as `<`.
    restart_ids = [i for i in start if i != ending[-1]] if start[0] in marker(tags.start) else []
    return ThinkingBudget(
        num_tokens,
        marker(tags.start),
        tuple(map(marker, (tags.end, *_OTHER_HARMONY_ENDS * structure.is_harmony))),
        tuple(ending),
        is_begun=structure.reasoning == "begun" or _is_open(structure.prefill, tags),
        may_resume=structure.may_resume_reasoning,
        restart_id=next(iter(restart_ids), None),
    )


def completion_budget(
    num_tokens: int, prompt: TokenizedPrompt, config: ParserConfig, tokenizer: Tokenizer
) -> ThinkingBudget | None:
    """Returns the budget of a raw prompt's continuation, or None if the model does not reason."""
    if not config.has_reasoning or tokenizer.source is None:
        return None
    text, tags = prompt.text or tokenizer.decode(prompt.token_ids), config.think_tags
    structure = ResponseStructure("begun" if _is_open(text, tags) else "optional", think_tags=tags)
    return chat_budget(num_tokens, structure, tokenizer)


def _is_open(text: str, tags: ThinkTags) -> bool:
    return text.rfind(tags.start) > text.rfind(tags.end)
