"""OpenAI's objects that ask for structured output, and their conversion for the frontend."""

from typing import Any, Literal

from pydantic import Field

from ferrule.core.errors import InvalidRequestError
from ferrule.frontend.params import StructuredOutputsParams
from ferrule.server.base_request import JsonObject


class JsonSchemaFormat(JsonObject):
    """The `json_schema` of a response format. Without a `schema`, it allows any object."""

    schema_: dict[str, Any] | None = Field(default=None, alias="schema")

    def to_params(self) -> StructuredOutputsParams | None:
        """Returns the structured output, or None if a schema seems to be under the wrong key."""
        if self.schema_ is not None:
            return StructuredOutputsParams(json=self.schema_)
        has_only_labels = (self.model_extra or {}).keys() <= {"name", "description", "strict"}
        return StructuredOutputsParams(json_object=True) if has_only_labels else None


class ResponseFormat(JsonObject):
    """OpenAI's way to ask for structured output."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchemaFormat | None = None

    def to_params(self) -> StructuredOutputsParams | None:
        schema = self.json_schema
        if self.type == "json_schema" and schema and (params := schema.to_params()):
            return params
        others = (self.model_extra or {}).values()
        if self.type == "json_schema" or schema or dict in map(type, others):
            raise InvalidRequestError(
                'response_format: a schema goes in json_schema.schema, with the type "json_schema"',
                "response_format",
            )
        return StructuredOutputsParams(json_object=True) if self.type == "json_object" else None
