"""Describes a request's thinking budget to the engine, in the markers of the model's reasoning."""

import re
from dataclasses import replace

from ferrule.core.errors import InvalidRequestError
from ferrule.core.thinking_budget import Marker, ThinkingBudget
from ferrule.frontend.chat.parser_config import ParserConfig
from ferrule.frontend.chat.request import ChatRequest
from ferrule.frontend.chat.response_structure import ResponseStructure
from ferrule.frontend.tokenizer import TokenizedPrompt, Tokenizer

_OTHER_HARMONY_ENDS = ("<|start|>", "<|channel|>final", "<|channel|>commentary")
"""The next message ends the reasoning, even if the model leaves out `<|end|>`."""


def chat_budget(
    num_tokens: int,
    chat: ChatRequest,
    prompt: str,
    structure: ResponseStructure,
    config: ParserConfig,
    tokenizer: Tokenizer,
) -> ThinkingBudget | None:
    """Returns the budget of a chat's reply, or None if the reply cannot reason."""
    if not _may_reason(config):
        return None
    # Reasoning that stays in the answer is limited too, unless a grammar holds all of the answer.
    if not (config.has_reasoning or structure.has_grammar):
        as_split = replace(config, has_reasoning=True)
        structure = ResponseStructure.of(chat, prompt, as_split, is_structured=False)
    if structure.reasoning == "never" and not structure.may_resume_reasoning:
        return None
    return _budget(num_tokens, structure, tokenizer)


def completion_budget(
    num_tokens: int, prompt: TokenizedPrompt, config: ParserConfig, tokenizer: Tokenizer
) -> ThinkingBudget | None:
    """Returns the budget of a raw prompt's continuation, or None if the model does not reason."""
    if tokenizer.source is None or not _may_reason(config):
        return None
    text, tags = prompt.text or tokenizer.decode(prompt.token_ids), config.think_tags
    structure = ResponseStructure("begun" if tags.is_open_in(text) else "optional", think_tags=tags)
    return _budget(num_tokens, structure, tokenizer)


def _may_reason(config: ParserConfig) -> bool:
    """Whether the model may reason. Refuses the request if its reasoning cannot be ended."""
    if config.reasoning_markers == "unknown":
        raise InvalidRequestError(
            "thinking_token_budget: this model reasons between markers that Ferrule does not know, "
            "so it cannot be made to stop. Leave the budget out, or start with --reasoning-parser",
            "thinking_token_budget",
        )
    return config.reasoning_markers == "known"


def _budget(num_tokens: int, structure: ResponseStructure, tokenizer: Tokenizer) -> ThinkingBudget:
    def marker(tag: str) -> Marker:
        tokens = tokenizer.control_tokens_in(tag)
        pieces = re.split(f"({'|'.join(map(re.escape, tokens)) or '$'})", tag)
        return tuple(tokens.get(piece, piece) for piece in pieces if piece)

    tags = structure.think_tags
    ends = (tags.end, *_OTHER_HARMONY_ENDS) if structure.is_harmony else (tags.end,)
    start, ending = (
        tokenizer.encode(text, add_special_tokens=False).token_ids
        for text in (tags.start, structure.reasoning_end)
    )
    # A start that is spelled out begins with a token that an answer may need, such as `<`.
    restart_ids = [i for i in start if i != ending[-1]] if start[0] in marker(tags.start) else []
    return ThinkingBudget(
        num_tokens=num_tokens,
        start=marker(tags.start),
        ends=tuple(map(marker, ends)),
        ending=tuple(ending),
        is_begun=structure.reasoning == "begun" or tags.is_open_in(structure.prefill),
        may_resume=structure.may_resume_reasoning,
        restart_id=next(iter(restart_ids), None),
    )
