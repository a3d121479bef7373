"""Describes a request's thinking budget to the engine, in the markers of the model's reasoning."""

import re

from ferrule.core.thinking_budget import Marker, ThinkingBudget
from ferrule.frontend.chat.parser_config import ParserConfig
from ferrule.frontend.chat.response_structure import ResponseStructure
from ferrule.frontend.tokenizer import TokenizedPrompt, Tokenizer


def chat_budget(
    num_tokens: int, structure: ResponseStructure, tokenizer: Tokenizer
) -> ThinkingBudget | None:
    """Returns the budget of a chat's reply, or None if the reply cannot reason."""
    if structure.reasoning == "never":
        return None

    def marker(tag: str) -> Marker:
        tokens = tokenizer.control_tokens_in(tag)
        pieces = re.split(f"({'|'.join(map(re.escape, tokens)) or '$'})", tag)
        return tuple(tokens.get(piece, piece) for piece in pieces if piece)

    start, end = map(marker, structure.think_tags)
    ending = tokenizer.encode(structure.reasoning_end, add_special_tokens=False).token_ids
    is_begun, may_resume = structure.reasoning == "begun", structure.may_resume_reasoning
    return ThinkingBudget(num_tokens, (start,), (end,), tuple(ending), is_begun, may_resume)


def completion_budget(
    num_tokens: int, prompt: TokenizedPrompt, config: ParserConfig, tokenizer: Tokenizer
) -> ThinkingBudget | None:
    """Returns the budget of a raw prompt's continuation, or None if the model does not reason."""
    if not config.has_reasoning or tokenizer.source is None:
        return None
    text, tags = prompt.text or tokenizer.decode(prompt.token_ids), config.think_tags
    is_begun = text.rfind(tags.start) > text.rfind(tags.end)
    structure = ResponseStructure("begun" if is_begun else "optional", think_tags=tags)
    return chat_budget(num_tokens, structure, tokenizer)
