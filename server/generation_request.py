"""The part of a request body that every protocol for generation shares: the sampling settings."""

import json
from contextlib import suppress
from typing import Any, ClassVar

from pydantic import Field, create_model, field_validator

from ferrule.core.errors import InvalidRequestError
from ferrule.frontend.chat.request import ChatRequest
from ferrule.frontend.checkpoint.generation_config import with_defaults
from ferrule.frontend.input_processor import InputProcessor
from ferrule.frontend.params import RequestOptions, SamplingParams, StructuredOutputsParams
from ferrule.frontend.request_state import RequestState
from ferrule.server.base_request import BaseRequest, ListOf, request_fields
from ferrule.server.json_body import check_values
from ferrule.server.options import HttpOptions
from ferrule.server.reply_limits import limit_reply
from ferrule.server.unknown_fields import UNSUPPORTED, NeutralValues

_FIELDS = request_fields(RequestOptions, SamplingParams)
_NEEDS_CHOICES: NeutralValues = {"n": (1,), "logprobs": (False,), "prompt_logprobs": ()}
CHOICE_FIELDS = {name: _FIELDS.pop(name) for name in _NEEDS_CHOICES}
"""The settings whose results only a reply with `choices` has a place for."""
_WithSettings = create_model("_WithSettings", __base__=BaseRequest, **_FIELDS)


class GenerationRequest(_WithSettings):
    """A body with a field for each request option, and each setting outside `CHOICE_FIELDS`.

    A protocol's own names for settings go through `_settings` and `_output_format`.
    """

    _unsupported: ClassVar[NeutralValues] = UNSUPPORTED | _NEEDS_CHOICES
    accepted_types: ClassVar[dict[str, str]] = {"stop": "a string or a list of strings"}

    _large_reply_remedy: ClassVar[str] = "set max_tokens to at most {}, or stream it"
    _streams_hold_reply: ClassVar[bool] = False
    """Whether a stream ends with the whole reply, and so is limited as a whole one is."""

    stream: bool = False
    stop: str | ListOf[str] | None = Field(  # one string may come without a list
        default=None, description=SamplingParams.model_fields["stop"].description
    )

    @field_validator("structured_outputs", mode="before")
    @classmethod
    def _drop_unset_options(cls, options: object) -> object:
        """Drops null and false options, such as `disable_any_whitespace` from vLLM's own class."""
        if isinstance(options, dict):
            return {key: v for key, v in options.items() if v is not None and v is not False}
        return options

    def _settings(self) -> dict[str, Any]:
        """Returns the sampling settings that the client sent, under the frontend's names."""
        return self.values_for(SamplingParams)

    def _output_format(self) -> StructuredOutputsParams | None:
        """Returns the structured output that the protocol's own field asks for."""
        return None

    def _sampling_params(self, defaults: dict[str, Any], limits: HttpOptions) -> SamplingParams:
        settings = self._settings()
        if settings.get("n", 1) > limits.max_n:
            raise InvalidRequestError(f"n: the most is {limits.max_n} (--max-n)", "n")
        if "stop" in settings:
            settings["stop"] = _stop_strings(settings["stop"], limits)
        settings["structured_outputs"] = self._structured_outputs(
            settings.get("structured_outputs"), limits.max_json_depth
        )
        return SamplingParams(**with_defaults(defaults, settings))

    def _structured_outputs(
        self, params: StructuredOutputsParams | None, max_depth: int
    ) -> StructuredOutputsParams | None:
        from_format = self._output_format()
        if params and from_format:
            raise InvalidRequestError(
                "response_format: give either this or structured_outputs", "response_format"
            )
        if params and isinstance(params.schema_, str):
            schema = None
            with suppress(ValueError, RecursionError):  # reported when the grammar is built
                schema = json.loads(params.schema_)
            check_values([schema], "structured_outputs", max_depth)
        return params or from_format

    def _request_options(self) -> RequestOptions:
        return RequestOptions(**self.values_for(RequestOptions))

    def _prepare_chat(
        self, chat: ChatRequest, input_processor: InputProcessor, limits: HttpOptions
    ) -> RequestState:
        """Renders and tokenizes a conversation, with this body's settings and the limits."""
        defaults = {"max_tokens": None} | input_processor.sampling_defaults
        params = self._sampling_params(defaults, limits)
        request_state = input_processor.chat(chat, params, self._request_options())
        self._limit_reply(request_state, input_processor, limits)
        return request_state

    def _limit_reply(
        self, request_state: RequestState, input_processor: InputProcessor, limits: HttpOptions
    ) -> None:
        limit_reply(
            request_state,
            limits,
            input_processor.limits.max_model_len,
            echoed_tokens=self._num_echoed_tokens(request_state),
            is_stream=self.stream and not self._streams_hold_reply,
            has_max_tokens="max_tokens" in self._settings(),
            remedy=self._large_reply_remedy,
        )

    def _num_echoed_tokens(self, request_state: RequestState) -> int:
        return 0


def _stop_strings(stop: str | list[str], limits: HttpOptions) -> list[str]:
    stops = [stop] if isinstance(stop, str) else stop
    if len(stops) > (most := limits.max_stop_strings):
        raise InvalidRequestError(f"stop: at most {most} strings (--max-stop-strings)", "stop")
    if max(map(len, stops), default=0) > (most := limits.max_stop_length):
        raise InvalidRequestError(
            f"stop: at most {most} characters in each (--max-stop-length)", "stop"
        )
    return list(filter(None, stops))  # web forms send an empty string for no stop
