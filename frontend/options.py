"""The frontend's options. As in `EngineOptions`, each field is a flag and holds its default."""

from typing import Annotated, Any

from pydantic import AfterValidator, Field, Json

from ferrule.core.plugins import Plugins
from ferrule.core.validated import Validated
from ferrule.frontend.tool_formats import (
    REASONING_PARSERS,
    RESPONSE_TEMPLATE,
    TOOL_FORMATS,
    parser_names,
)

_Name = Annotated[str, Field(min_length=1)]
_Seconds = Annotated[float, Field(gt=0, le=86_400)]
_REASONING_PARSER_NAMES = ("auto", "none", *sorted([RESPONSE_TEMPLATE, *REASONING_PARSERS]))


def _check_tool_parser(name: str) -> str:
    if name not in parser_names(TOOL_FORMATS):
        plugins = Plugins.discover()
        if name not in (names := parser_names([*TOOL_FORMATS, *plugins.tool_formats()])):
            raise ValueError(f"choose from {', '.join(names)}{plugins.describe_failures()}")
    return name


def _check_reasoning_parser(name: str) -> str:
    if name not in _REASONING_PARSER_NAMES:
        raise ValueError(f"choose from {', '.join(_REASONING_PARSER_NAMES)}")
    return name


class TextOptions(Validated):
    """The options of the tokenizer, the chat template and the parsers. `LLM` takes them too."""

    tokenizer: _Name | None = Field(
        default=None, description="Another checkpoint to take the tokenizer from."
    )
    tokenizer_revision: _Name | None = Field(
        default=None, description="The tokenizer's Hub branch, tag or commit."
    )
    chat_template: _Name | None = Field(
        default=None, description="A Jinja file or template, in place of the model's."
    )
    default_chat_template_kwargs: dict[str, Any] | Json[dict[str, Any]] | None = Field(
        default=None, description="A JSON object of template variables; a request's own win."
    )
    generation_config: _Name = Field(
        default="auto",
        description="Where sampling defaults and further end tokens come from: auto (the model's "
        "generation_config.json), a folder with such a file, or none.",
    )
    override_generation_config: dict[str, Any] | Json[dict[str, Any]] | None = Field(
        default=None, description="A JSON object of sampling defaults that win over that file."
    )
    tool_call_parser: Annotated[str, AfterValidator(_check_tool_parser)] = Field(
        default="auto",
        description="How the model writes tool calls; auto reads its template. One of "
        f"{', '.join(parser_names(TOOL_FORMATS))}, or a plugin's format.",
    )
    reasoning_parser: Annotated[str, AfterValidator(_check_reasoning_parser)] = Field(
        default="auto",
        description="Split reasoning from answers; auto reads the template. One of "
        f"{', '.join(_REASONING_PARSER_NAMES)}.",
    )
    grammar_timeout: _Seconds = Field(
        default=5, description="Seconds of CPU time that a request's grammar may take."
    )
    truncate_long_inputs: bool = Field(
        default=False,
        description="Cut a pooling model's input that is past the limit. Default: refuse it.",
    )


class QueueOptions(Validated):
    """The limits on queued requests and unread output. `AsyncLLM` takes them too."""

    max_num_queued_reqs: int = Field(
        default=4096, ge=1, description="Most sequences waiting or running."
    )
    max_request_tokens: int = Field(
        default=2**21,
        ge=1,
        description="Most prompt tokens in a request of several sequences, counted for each.",
    )
    max_unread_chunks: int = Field(
        default=8192, ge=1, description="Most chunks that a client may leave unread."
    )
