"""JSON schemas as clients write them: what is enforced, what is left out, what is refused."""

import enum
import json
import uuid
from contextlib import closing
from datetime import date
from pathlib import Path
from random import Random
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pydantic
import pytest
import transformers

from ferrule.core.errors import InvalidRequestError
from ferrule.core.request import RequestLimits
from ferrule.frontend.chat.parser_config import ParserConfig
from ferrule.frontend.chat.request import ChatRequest
from ferrule.frontend.input_processor import InputProcessor, ProcessorConfig
from ferrule.frontend.params import RequestOptions, SamplingParams
from ferrule.frontend.structured_output.compiler import GrammarCompiler
from ferrule.frontend.structured_output.matcher import Vocabulary
from ferrule.frontend.tokenizer import Tokenizer
from ferrule.frontend.tool_formats import LLAMA3

END = 2
INT64 = {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}
UINT64 = {"type": "integer", "minimum": 0, "maximum": 2**64 - 1}
STRING = {"type": "string"}


class SchemaChecker:
    """Compiles a request's schema to a matcher, and checks what that allows."""

    def __init__(self, source):
        size = len(source)
        self._tokenizer = Tokenizer(source, "{{ tools }}")
        text = ProcessorConfig(self._tokenizer, ParserConfig(LLAMA3, has_reasoning=False), {})
        self._input_processor = InputProcessor(text, RequestLimits(size, 2**20, 5))
        vocabulary = Vocabulary(source.backend_tokenizer.to_str(), size, size, (END,))
        self.compiler = GrammarCompiler(vocabulary, 5)

    def matchers(self, count, form=None, **chat):
        chat = ChatRequest(messages=[{"role": "user", "content": "Hi"}], **chat)
        request_state = self._input_processor.chat(
            chat, SamplingParams(structured_outputs=form), RequestOptions()
        )
        return self.compiler.compile(request_state.grammar, count)

    def allowed(self, texts, **request):
        """Returns the texts that the grammar allows as a whole output."""
        matchers = self.matchers(len(texts), **request)
        return [text for text, m in zip(texts, matchers, strict=True) if self._allows(m, text)]

    def allowed_values(self, schema, values):
        texts = [json.dumps(value, ensure_ascii=False) for value in values]
        return list(map(json.loads, self.allowed(texts, form={"json": schema})))

    def allowed_arguments(self, schema, values, tool_choice="auto"):
        """Returns the values allowed as a strict tool's arguments, beside a second, plain tool."""
        parameters = {"fine": object_of(a=STRING), "book": schema}
        functions = [{"name": n, "parameters": p, "strict": True} for n, p in parameters.items()]
        tools = [{"function": function} for function in functions]
        texts = [json.dumps({"name": "book", "parameters": value}) for value in values]
        texts += ["Hi.", '{"name": "fine", "parameters": {"a": 1}}']
        allowed = self.allowed(texts, tools=tools, tool_choice=tool_choice)
        assert ("Hi." in allowed, texts[-1] in allowed) == (tool_choice == "auto", False)
        return [json.loads(text)["parameters"] for text in allowed if text != "Hi."]

    def random_outputs(self, schema, count):
        closers = self._ids('",]}')
        for seed, matcher in enumerate(self.matchers(count, form={"json": schema})):
            random, token_ids = Random(seed), []
            while END not in token_ids:
                allowed = allowed_ids(matcher)
                weights = [20 if token_id in closers else 1 for token_id in allowed]
                token_ids += random.choices(allowed, weights)
                matcher.advance(token_ids[-1])
            yield json.loads(self._tokenizer.decode(token_ids[:-1]))

    def _ids(self, text):
        return self._tokenizer.encode(text, add_special_tokens=False).token_ids

    def _allows(self, matcher, text):
        for token_id in [*self._ids(text), END]:
            if not matcher.allowed_tokens()[token_id // 8] >> token_id % 8 & 1:
                return False
            matcher.advance(token_id)
        return True


def allowed_ids(matcher):
    bits = np.unpackbits(np.frombuffer(matcher.allowed_tokens(), "u1"), bitorder="little")
    return bits.nonzero()[0].tolist()


@pytest.fixture(scope="module")
def schemas(tiny_llama):
    schemas = SchemaChecker(transformers.AutoTokenizer.from_pretrained(tiny_llama))
    with closing(schemas.compiler):
        yield schemas


def object_of(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def schema_of(annotation):
    return pydantic.TypeAdapter(annotation).json_schema()


def check_agreement(schemas, schema, values):
    """Checks that the grammar allows exactly the values that jsonschema accepts."""
    validator = jsonschema.validators.validator_for(schema)(schema)
    valid = [value for value in values if validator.is_valid(value)]
    assert valid
    assert schemas.allowed_values(schema, values) == valid
    for output in schemas.random_outputs(schema, 4):
        validator.validate(output)


def around(*numbers):
    return [number + step for number in numbers for step in (-1, 0, 1)]


@pytest.mark.parametrize(
    "schema",
    [
        {"const": 2**53 + 1},
        {"type": "integer", "enum": [1, 2**63 - 1, 2**64 - 1, -(2**63), 10**30 + 1, "1"]},
        INT64,
        UINT64,
        {"type": "integer", "exclusiveMinimum": 2**53, "exclusiveMaximum": 2**63},
        {"type": "integer", "minimum": 2**63 - 1},
        {"type": ["integer", "null"], "exclusiveMaximum": -(2**63)},
        {"type": "integer", "minimum": -1e30, "maximum": 9.223372036854776e18},
        {"type": "number", "minimum": 0.5, "maximum": 2**64 - 1},
        {"type": "number", "minimum": -1.7976931348623157e308, "maximum": 1.7976931348623157e308},
        {"enum": [123456789.12345679, 1e300, 0.5]},
        {"type": "number", "exclusiveMinimum": 5e-324, "maximum": 0.7000000000000001},
    ],
)
def test_numbers_past_a_floats_precision_are_exact(schemas, schema):
    values = [
        *around(0, 2**53, 2**63, -(2**63), 2**64, 10**30),
        0.5,
        -2.5,
        123456789.12345679,
        None,
    ]
    check_agreement(schemas, schema, values)


def test_any_range_of_integers_is_exact(schemas):
    random = Random(0)
    for _ in range(12):
        low, high = sorted(
            random.randint(-(10**size), 10**size) for size in (25, random.randrange(26))
        )
        inside = [random.randint(low, high) // 10**size * 10**size for size in range(0, 25, 3)]
        schema = {"type": "integer", "minimum": low, "maximum": high}
        check_agreement(schemas, schema, around(low, high, 0, *inside))


def test_large_numbers_are_exact_at_any_depth(schemas):
    pair = {"type": "array", "prefixItems": [STRING, UINT64], "minItems": 1, "items": False}
    properties = {
        "note": STRING,
        "id": {"anyOf": [UINT64, {"type": "null"}]},
        "ids": {"type": "array", "items": INT64, "minItems": 2, "maxItems": 3},
        "pair": pair,
        "next": {"$ref": "#"},
    }
    schema = {"type": "object", "properties": properties, "required": ["id"]}
    schema["additionalProperties"] = {"const": 2**53 + 1}
    extras = [
        *({"ids": [-(2**63)] * count} for count in range(5)),
        *({"pair": items} for items in ([], ["a"], ["a", 2**64 - 1], ["a", 2**64], ["a", 1, 1])),
        *({"next": {"id": number}} for number in around(2**64 - 1)),
        *({"other": number, "more": 2**53 + 1} for number in around(2**53 + 1)),
    ]
    values = [{}, {"note": "a"}, {"note": "a", "id": None}, {"note": 2**53 + 1, "id": 1}]
    check_agreement(schemas, schema, values + [{"id": 2**64 - 1} | extra for extra in extras])
    calls = [{"id": number} for number in (2**64 - 1, 2**64)]
    assert schemas.allowed_arguments(schema, calls, "required") == calls[:1]


def test_a_wide_object_may_hold_large_numbers(schemas):
    schema = {"type": "object", "properties": {f"id{index}": UINT64 for index in range(300)}}
    values = [{"id7": 1, "id299": number} for number in (2**64 - 1, 2**64)]
    assert schemas.allowed_values(schema, values) == values[:1]


def test_a_large_number_among_other_keywords_is_kept_to_or_refused(schemas):
    check_agreement(schemas, INT64 | {"multipleOf": 5}, [*around(-10, 10**15), 2**63 + 2])
    with pytest.raises(InvalidRequestError, match="const cannot be enforced: 9007199254740993"):
        schemas.matchers(1, form={"json": {"const": 2**53 + 1, "multipleOf": 3}})
    with pytest.raises(InvalidRequestError, match="%json has too many digits"):
        schemas.matchers(1, form={"grammar": 'start: %json {"const": 9007199254740993}'})


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    friend: "Pet | None" = None


class Dog(pydantic.BaseModel):
    kind: Literal["dog", "pup"] = "dog"


Pet = Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
Cat.model_rebuild()
Side = enum.Enum("Side", {"LEFT": "left", "RIGHT": "right"})
AN_ID = str(uuid.UUID(int=7, version=4))


@pytest.mark.parametrize(
    ("annotation", "good", "bad"),
    [
        (Path, ["/a/b"], [1]),
        (pydantic.UUID4, [AN_ID], [1]),
        (bytes, ["abc"], [1]),
        (pydantic.SecretStr, ["abc"], [1]),
        (uuid.UUID, [AN_ID], ["abc"]),
        (date, ["2024-02-29", "2000-02-29", "2023-02-28", "2023-12-29"], ["2100-02-29"]),
        (dict[Literal["a", "b"], int], [{}, {"b": 1}, {"a": 1, "b": 2}], [{"c": 1}, {"a": "1"}]),
        (dict[Side, int], [{"right": 1}], [{"up": 1}]),
        (dict[uuid.UUID, int], [{AN_ID: 1}], [{"a": 1}]),
        (dict[Annotated[str, pydantic.Field(max_length=2)], int], [{"ab": 1}], [{"abc": 1}]),
        (Pet, [{"kind": "cat", "friend": {"kind": "pup"}}], [{}, {"kind": "cat", "friend": {}}]),
    ],
)
def test_pydantics_types_are_enforced(schemas, annotation, good, bad):
    assert schemas.allowed_values(schema_of(annotation), good + bad) == good


DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@"
ZOD_EMAIL += r"([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
PYDANTIC_DECIMAL = r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"
LOOKALIKES = object_of(**dict.fromkeys(["format", "uniqueItems", "$ref", "not", "$id"], STRING))


@pytest.mark.parametrize(
    ("schema", "values"),
    [
        # As zod writes a record, an optional item, a format of its own and a type used twice.
        ({"propertyNames": STRING, "additionalProperties": STRING}, [{"a": "b"}, {"a": 1}]),
        ({"propertyNames": STRING | {"pattern": "^a"}}, [{"ab": 1}, {"b": 1}]),
        ({"items": {"anyOf": [{"not": {}}, STRING]}}, [["a"], [1]]),
        (STRING | {"format": "cuid2", "pattern": "^[0-9a-z]+$"}, ["a1", "A"]),
        (
            object_of(
                a={"oneOf": [STRING, {"type": "null"}]}, b={"$ref": "#/properties/a/oneOf/0"}
            ),
            [{"a": None, "b": "c"}, {"a": None, "b": None}],
        ),
        (DRAFT_7 | {"items": [STRING], "additionalItems": False}, [["a"], [1], ["a", "b"]]),
        (
            STRING | {"pattern": ZOD_EMAIL},
            [f"{n}@b.org" for n in ("a", "a'.b", ".a", "a..b", "a'")],
        ),
        (STRING | {"pattern": PYDANTIC_DECIMAL}, ["-01.50", "1.", ".5", "-.", "", "1.2.3"]),
        # Names and values that only look like keywords.
        (LOOKALIKES, [dict.fromkeys(LOOKALIKES["required"], value) for value in ("a", 1)]),
        ({"const": {"format": "path", "$ref": 1}}, [{"format": "path", "$ref": 1}, {"$ref": 1}]),
        (STRING | {"default": {"not": 1}, "$defs": {"unused": {"uniqueItems": True}}}, ["a", 1]),
        # Keywords that rule nothing out.
        (
            {"type": "array", "uniqueItems": False, "then": False, "maxItems": 2.0},
            [[1, 1], [1] * 3],
        ),
        (STRING | {"maxLength": 2**53 - 1}, ["a", 1]),
        ({"$ref": "#a", "$defs": {"b": {"$anchor": "a"} | STRING}}, ["a", 1]),
        (
            {"$id": "https://a.example/", "$ref": "b", "$defs": {"c": {"$id": "b"} | STRING}},
            ["a", 1],
        ),
    ],
)
def test_a_schema_means_what_it_does_to_a_validator(schemas, schema, values):
    check_agreement(schemas, schema, values)


def test_a_declared_name_cannot_be_escaped_to_give_it_another_type(schemas):
    schema = {"type": "object", "properties": {"é": STRING}}
    texts = ['{"é": "a"}', r'{"\u00e9": 1}']
    assert schemas.allowed(texts, form={"json": schema}) == texts[:1]


UNENFORCEABLE = [
    ("uniqueItems", schema_of(set[int]), [1, 2], ["a"]),
    ("pattern", STRING | {"pattern": r"^(?=.*\d).+$", "maxLength": 3}, "a1", "abc1"),
    ("oneOf", {"oneOf": [{"type": "integer"}, {"type": "number"}]}, 0.5, "a"),
    ("not", STRING | {"not": {"const": "a"}}, "b", 1),
    ("if", STRING | {"if": {"minLength": 2}, "then": {"pattern": "^a"}}, "ab", 1),
    ("minProperties", {"type": "object", "minProperties": 2}, {"a": 1, "b": 2}, 1),
    ("multipleOf", {"type": "integer", "multipleOf": 429496729}, 0, "a"),
    ("type", {"type": "float", "maximum": 1}, 0.5, 2),
    (r"\$ref", {"$ref": "#/$defs/absent", "type": "string"}, "a", 1),
    (
        "patternProperties",
        {"type": "object", "patternProperties": {"^(?!a)": True}, "additionalProperties": False},
        {"b": 1},
        1,
    ),
]


@pytest.mark.parametrize(("keyword", "schema", "good", "bad"), UNENFORCEABLE)
def test_what_cannot_be_enforced_never_blocks_auto(schemas, caplog, keyword, schema, good, bad):
    calls = [{"x": good}, {"x": bad}, {}]
    assert schemas.allowed_arguments(object_of(x=schema), calls) == calls[:1]  # the rest holds
    assert "'book'" in caplog.text
    assert keyword.lstrip("\\") in caplog.text


@pytest.mark.parametrize(("keyword", "schema"), [case[:2] for case in UNENFORCEABLE])
def test_where_output_is_forced_the_refusal_names_tool_and_keyword(schemas, keyword, schema):
    with pytest.raises(InvalidRequestError, match=f"^tools: .*'book': {keyword} .*cannot be"):
        schemas.allowed_arguments(object_of(x=schema), [], "required")
    with pytest.raises(InvalidRequestError, match=f"^structured_outputs: {keyword} "):
        schemas.matchers(1, form={"json": schema})


def test_a_tool_that_nothing_fits_is_named_or_left_free(schemas):
    schema = object_of(x={"type": "integer", "minimum": 3, "maximum": 1})
    assert schemas.allowed_arguments(schema, [{"x": 2}, 2]) == [{"x": 2}]
    with pytest.raises(InvalidRequestError, match=r"'book': Unsatisfiable"):
        schemas.allowed_arguments(schema, [], "required")
