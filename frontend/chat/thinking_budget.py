"""Describes a request's thinking budget to the engine, in the markers of the model's reasoning."""

from ferrule.core.thinking_budget import Marker, ThinkingBudget
from ferrule.frontend.chat.parser_config import ParserConfig, ThinkTags
from ferrule.frontend.chat.response_structure import ResponseStructure
from ferrule.frontend.tokenizer import TokenizedPrompt, Tokenizer


def chat_budget(
    num_tokens: int, structure: ResponseStructure, tokenizer: Tokenizer
) -> ThinkingBudget | None:
    """Returns the budget of a chat's reply, or None if the reply cannot reason."""
    if structure.reasoning == "never":
        return None
    return _budget(num_tokens, structure.think_tags, tokenizer, structure.reasoning == "begun")


def completion_budget(
    num_tokens: int, prompt: TokenizedPrompt, config: ParserConfig, tokenizer: Tokenizer
) -> ThinkingBudget | None:
    """Returns the budget of a raw prompt's continuation, or None if the model does not reason."""
    if not config.has_reasoning or tokenizer.source is None:
        return None
    text, tags = prompt.text or tokenizer.decode(prompt.token_ids), config.think_tags
    return _budget(num_tokens, tags, tokenizer, text.rfind(tags.start) > text.rfind(tags.end))


def _budget(
    num_tokens: int, tags: ThinkTags, tokenizer: Tokenizer, is_begun: bool
) -> ThinkingBudget:
    def marker(tag: str) -> Marker:
        token_id = tokenizer.added_id(tag)
        return (tag if token_id is None else token_id,)

    # After a bare end tag in mid-sentence, SmolLM3 goes on reasoning in its answer.
    ending = tokenizer.encode("\n" + tags.end, add_special_tokens=False).token_ids
    starts, ends = (marker(tags.start),), (marker(tags.end),)
    return ThinkingBudget(num_tokens, starts, ends, tuple(ending), is_begun)
