"""Describes the parts that one chat response may have, for its parser and its grammar."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, Self

from transformers.utils.chat_parsing.response_templates import ResponseTemplate

from ferrule.core.errors import InvalidRequestError
from ferrule.core.tool_format import ToolCallFormat, markers_of, syntax_of
from ferrule.frontend.chat.call_ids import earlier_call_ids
from ferrule.frontend.chat.parser_config import ParserConfig
from ferrule.frontend.chat.request import ChatRequest
from ferrule.frontend.structured_output.argument_types import ArgumentTypes, argument_types
from ferrule.frontend.tool_formats import (
    HARMONY,
    HARMONY_THINK_TAGS,
    HERMES,
    THINK_TAGS,
    ThinkTags,
)

ReasoningState = Literal["never", "optional", "begun"]


@dataclass(frozen=True, slots=True)
class ResponseStructure:
    """The parts that a response may have: first any reasoning, then text and tool calls."""

    reasoning: ReasoningState = "never"
    """Whether the model may start to reason, or the prompt has already opened the reasoning."""
    tool_format: ToolCallFormat | None = None
    """The format of tool calls, or None if the response may make none."""
    functions: Mapping[str, ArgumentTypes] = field(default_factory=dict)
    """The functions that may be called, by name."""
    may_call_several: bool = True
    may_call_after_text: bool = True
    think_tags: ThinkTags = THINK_TAGS
    may_resume_reasoning: bool = False
    """Whether reasoning may also start after text or a call."""
    has_grammar: bool = False
    is_continued: bool = False
    """Whether the response continues the text of the last message."""
    starts_text: bool = False
    """Whether to drop the space that the tokenizer puts before a text's first word."""
    earlier_call_ids: frozenset[str] = frozenset()
    end_tokens: tuple[str, ...] = ()
    """The tokens that end the response, beside the model's EOS tokens."""
    response_template: ResponseTemplate | None = None
    """The checkpoint's description of a response, which then decides how it is parsed."""
    prefill: str = ""
    """The start of the response that is in the prompt, for `response_template`."""

    @classmethod
    def of(
        cls, chat: ChatRequest, prompt: str, parser_config: ParserConfig, *, is_structured: bool
    ) -> Self:
        """Derives the structure from a request and its rendered `prompt`."""
        functions, known = chat.callable_functions, parser_config.tool_format
        if functions and not chat.must_call and parser_config.tool_parser_name is None:
            raise InvalidRequestError(
                "tools: the chat template shows them in a format that Ferrule does not know. Set "
                'tool_choice to "required" or to a function, or start with --tool-call-parser',
                "tools",
            )
        tool_format = (known or HERMES) if functions else None
        # No grammar follows a response template, so a constrained response is Hermes's.
        described = None if chat.must_call or is_structured else parser_config.response_template
        last, tags = chat.messages[-1], parser_config.think_tags
        continued = str(last.get("content") or "") if chat.continue_final_message else ""
        reasoning: ReasoningState = "never"
        if parser_config.has_reasoning:
            reasoning = "optional" if described else _reasoning_state(prompt, continued, tags)
        is_typed = described is not None or (known is not None and known.arguments is not None)
        schemas = {f.name: f.parameters if is_typed else None for f in functions}
        return cls(
            reasoning=reasoning,
            tool_format=tool_format,
            functions={name: argument_types(schema or {}) for name, schema in schemas.items()},
            may_call_several=chat.may_call_several,
            may_call_after_text=not is_structured,
            think_tags=tags,
            # Models also write `<think>` as ordinary text. The other tags are control tokens.
            may_resume_reasoning=parser_config.has_reasoning and tags != THINK_TAGS,
            is_continued=bool(continued),
            starts_text=not continued and not is_structured,  # a grammar has counted the space
            earlier_call_ids=earlier_call_ids(tool_format or HERMES, chat.messages, prompt),
            end_tokens=known.end_tokens if known else (),
            response_template=described,
            prefill=_prefill(described, prompt) if described else "",
        )

    @property
    def is_harmony(self) -> bool:
        """Whether the response is a series of Harmony messages, even if it may call no tools."""
        return self.think_tags == HARMONY_THINK_TAGS

    @property
    def reasoning_end(self) -> str:
        """The text that ends the reasoning and leads on to the answer."""
        if self.is_harmony:  # a call is in another channel than the answer
            channel = "" if self.functions else "final<|message|>"
            return f"<|end|><|start|>assistant<|channel|>{channel}"
        # After a bare end tag in mid-sentence, SmolLM3 goes on reasoning in its answer.
        return "\n" + self.think_tags.end

    @property
    def markers(self) -> list[str]:
        """The tags that mark the response's parts."""
        markers = list(self.think_tags) if self._may_reason else []
        return markers + (markers_of(self.tool_format) if self.tool_format else [])

    @property
    def syntax(self) -> str:
        """A text with every token that the parser must see, even if it is a special token."""
        if self.response_template is not None:
            fields = self.response_template.fields.values()
            patterns = [p.pattern for f in fields for p in (f.open_re, f.close_re) if p]
            patterns += [json.dumps(f.content_args, ensure_ascii=False) for f in fields]
            return " ".join(patterns).replace("\\", "")
        if self.is_harmony:
            return " ".join([*self.think_tags, syntax_of(HARMONY), *HARMONY.end_tokens])
        texts = list(self.think_tags) if self._may_reason else []
        return " ".join(texts + ([syntax_of(self.tool_format)] if self.tool_format else []))

    @property
    def _may_reason(self) -> bool:
        return self.reasoning != "never" or self.may_resume_reasoning


def _reasoning_state(prompt: str, continued: str, tags: ThinkTags) -> ReasoningState:
    """Finds whether the prompt ends inside reasoning. `continued` is the message to continue."""
    if continued:
        return "begun" if tags.is_open_in(continued) else "never"
    ending = prompt.rstrip()
    if ending.endswith(tags.start):
        return "begun"
    is_off = ending.endswith(tags.end) and tags != HARMONY_THINK_TAGS  # how templates turn it off
    return "never" if is_off else "optional"


def _prefill(described: ResponseTemplate, prompt: str) -> str:
    prefill = described.truncate_past_last_anchor(prompt)
    return "" if prefill == prompt else prefill  # then the anchor was not found
