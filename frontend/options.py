"""The frontend's options. As in `EngineOptions`, each field is a flag and holds its default."""

from typing import Annotated, Any, Literal

from pydantic import Field, Json

from ferrule.core.validated import Validated

_Name = Annotated[str, Field(min_length=1)]
_Seconds = Annotated[float, Field(gt=0, le=86_400)]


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
    tool_call_parser: Literal["auto", "hermes", "llama3_json", "mistral"] = Field(
        default="auto", description="How the model writes tool calls; auto reads its template."
    )
    reasoning_parser: Literal["auto", "none", "qwen3", "deepseek_r1", "mistral"] = Field(
        default="auto", description="Split reasoning from answers; auto reads the template."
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
