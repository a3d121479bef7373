"""Each sampling setting is declared once, and reaches Python, HTTP and the OpenAPI schema."""

from unittest.mock import Mock

import pytest
from pydantic import Field, ValidationError, create_model

import ferrule
from ferrule.core import sampling
from ferrule.core.errors import InvalidRequestError
from ferrule.server.app import create_app
from ferrule.server.base_request import MAX_SETTING_ITEMS, BaseRequest, request_fields
from ferrule.server.openai.protocol import ChatCompletionRequest, CompletionRequest
from ferrule.server.options import HttpOptions
from tests.support.chat_templates import HELLO
from tests.support.scripted_chat import ScriptedModel


class NewParams(sampling.SamplingParams):
    typical_p: float = Field(default=1.0, gt=0, le=1, description="A new number.")
    banned_ids: tuple[int, ...] = Field(default=(), description="A new list.")


NewRequest = create_model("NewRequest", __base__=BaseRequest, **request_fields(NewParams))


def parse(**fields):
    return NewParams(**NewRequest.model_validate(fields).values_for(NewParams))


def test_every_setting_is_in_the_python_api_and_described_for_both_routes():
    paths = create_app(Mock(), HttpOptions(), ["model"]).openapi()["paths"]
    assert sampling.SamplingParams.model_fields.keys() <= ferrule.SamplingParams.model_fields.keys()
    for path, overridden in (("/v1/completions", ()), ("/v1/chat/completions", ("logprobs",))):
        schema = paths[path]["post"]["requestBody"]["content"]["application/json"]["schema"]
        for name, field in sampling.SamplingParams.model_fields.items():
            assert field.description, f"{name} needs a description"
            if name not in overridden:
                assert schema["properties"][name]["description"] == field.description
                assert "default" not in schema["properties"][name]  # the checkpoint may set one


def test_a_new_setting_gets_its_type_bounds_and_default_from_its_declaration():
    assert parse(typical_p=None).model_fields_set == set()
    params = parse(typical_p="0.5", banned_ids=[1, 2.0])
    assert (params.typical_p, params.banned_ids) == (0.5, (1, 2))
    with pytest.raises(InvalidRequestError, match="typical_p: Input should be greater than 0"):
        parse(typical_p=0)
    for wrong in ({"typical_p": True}, {"banned_ids": [1] * (MAX_SETTING_ITEMS + 1)}):
        with pytest.raises(ValidationError):
            parse(**wrong)
    schema = NewRequest.model_json_schema()["properties"]["typical_p"]
    assert (schema["exclusiveMinimum"], schema["maximum"]) == (0, 1)


ODD_VALUES = [True, 0, -1, 0.5, 2**64, "", "a", "1", [], [-1], [""], [[]], {}, {"-1": 1}, {"a": {}}]


@pytest.mark.parametrize(
    ("body_type", "valid", "limits"),
    [
        (CompletionRequest, {"prompt": "Hi"}, (HttpOptions(), 4096)),
        (ChatCompletionRequest, {"messages": [HELLO]}, (HttpOptions(),)),
    ],
)
def test_an_odd_value_in_any_field_is_served_or_refused(byte_tokenizer, body_type, valid, limits):
    """Checks that an odd value is served, or refused by its field's name, and never gets a 500."""
    input_processor, num_served = ScriptedModel(byte_tokenizer.source).input_processor, 0
    named = set()
    for name in body_type.model_fields:
        for value in ODD_VALUES:
            try:
                body = body_type.model_validate(valid | {name: value})
            except ValidationError:
                continue
            try:
                body.prepare(input_processor, *limits)
                num_served += 1
            except InvalidRequestError as error:
                named.add((name, body.rename_error_field(error).field))
    # A prompt that is cut to no tokens is refused as an empty prompt.
    assert {name for name, field in named if name != field} == {"truncate_prompt_tokens"}
    assert num_served > 50
