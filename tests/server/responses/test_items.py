"""The chat messages that the items of a request's `input` become."""

from typing import get_args

import pytest
from openai.types.responses import ResponseInputItemParam
from typing_extensions import get_type_hints

from ferrule.core.errors import InvalidRequestError
from ferrule.server.encoded_reasoning import encode_reasoning
from ferrule.server.responses.items import to_messages
from tests.server.responses.helpers import called, result, said

HELLO = said("user", "Hello")
IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}
NO_IMAGE = "[An image was left out here, because you can read only text.]"


def messages_of(*items):
    return to_messages(items, lambda name, namespace: f"{namespace}/{name}" if namespace else name)


def thought(**fields):
    return {"type": "reasoning", "id": "rs_1", "summary": [], "content": None} | fields


def parts(kind, *texts):
    return [{"type": kind, "text": text} for text in texts]


def call(name, arguments, call_id="c1"):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def turn(*calls, content="", **fields):
    return said("assistant", content, tool_calls=list(calls), **fields)


def tool(content, call_id="c1"):
    return said("tool", content, tool_call_id=call_id)


def test_messages_come_with_or_without_a_type():
    refusal = [{"type": "refusal", "refusal": "No"}]
    assert messages_of(
        said("developer", parts("input_text", "a", "b"), type="message", id="msg_1"),
        "Hello",
        said("assistant", refusal, type="message", status="completed", phase=None),
        said("system", "Late"),
    ) == [said("developer", "a\nb"), HELLO, said("assistant", "No"), said("system", "Late")]


def test_a_run_of_reasoning_text_and_calls_is_one_turn():
    run = {"type": "custom_tool_call", "name": "run", "call_id": "c2", "input": "ls"}
    assert messages_of(
        thought(content=parts("reasoning_text", "One.")),
        said("assistant", parts("output_text", "First.")),
        called("f", namespace="crm"),
        thought(content=parts("reasoning_text", " Two.")),
        run,
        said("assistant", " Then."),
        result("x"),
        {"type": "custom_tool_call_output", "call_id": "c2", "output": "y"},
        called("f", "c3"),
    ) == [
        turn(
            call("crm/f", "{}"),
            call("run", {"input": "ls"}, "c2"),
            content="First. Then.",
            reasoning_content="One. Two.",
        ),
        tool("x"),
        tool("y", "c2"),
        turn(call("f", "{}", "c3")),
    ]


def test_adjacent_replies_are_two_turns_unless_the_first_is_commentary():
    first, second = said("assistant", "a"), said("assistant", "b")
    assert messages_of(first, second) == [first, second]
    assert messages_of(first | {"phase": "commentary"}, second) == [said("assistant", "a\n\nb")]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"content": parts("reasoning_text", "a"), "summary": parts("summary_text", "b")}, "a"),
        ({"encrypted_content": encode_reasoning("é"), "summary": parts("summary_text", "b")}, "é"),
        ({"encrypted_content": "gAAAAAB", "summary": parts("summary_text", "b", "c")}, "b\n\nc"),
        ({"encrypted_content": "gAAAAAB"}, None),
    ],
)
def test_reasoning_is_read_from_its_fullest_form(fields, expected):
    (message,) = messages_of(thought(**fields), said("assistant", "Hi"))
    assert message.get("reasoning_content") == expected
    assert len(messages_of(HELLO, thought(**fields))) == (2 if expected else 1)


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        (parts("input_text", "a", "b"), "a\nb"),
        ([*parts("input_text", "a"), IMAGE], f"a\n{NO_IMAGE}"),
        ({"é": 1}, '{"é": 1}'),
        ([1, 2], "[1, 2]"),
        (0, "0"),
        (None, ""),
    ],
)
def test_any_output_of_a_tool_becomes_text(output, expected):
    assert messages_of(result(output)) == [tool(expected)]


SHELL = {"commands": ["ls"]}
PATCH = {"type": "delete_file", "path": "a"}


@pytest.mark.parametrize(
    ("name", "sent", "arguments", "returned", "text"),
    [
        ("shell", {"action": SHELL}, SHELL, {"output": [{"stdout": "a"}]}, '{"stdout": "a"}'),
        ("local_shell", {"action": SHELL}, SHELL, {"output": "a"}, "a"),
        ("apply_patch", {"operation": PATCH}, PATCH, {"status": "failed"}, "failed"),
        ("computer", {"actions": []}, {"actions": []}, {"output": IMAGE}, NO_IMAGE),
        ("clock", {}, {}, {"output": "noon"}, "noon"),
    ],
)
def test_a_built_in_tools_call_is_a_function_call(name, sent, arguments, returned, text):
    assert messages_of(
        {"type": f"{name}_call", "id": "x", "call_id": "c1", "status": "completed", **sent},
        {"type": f"{name}_call_output", "call_id": "c1", **returned},
    ) == [turn(call(name, arguments)), tool(text)]


def test_a_hosted_call_brings_its_own_result():
    search = {"type": "web_search_call", "id": "ws", "status": "completed", "action": {"q": "a"}}
    mcp = called("find", None, type="mcp_call", id="m", server_label="crm", output="Found")
    drawing = {"type": "image_generation_call", "id": "ig", "result": "AAAA"}
    assert messages_of(called("f"), search, mcp, drawing, result("x")) == [
        *(turn(call("web_search", {"q": "a"}, "ws")), tool("completed", "ws")),
        *(turn(call("crm/find", "{}", "m")), tool("Found", "m")),
        *(turn(call("image_generation", {}, "ig")), tool(NO_IMAGE, "ig")),
        *(turn(call("f", "{}")), tool("x")),
    ]


def test_every_item_type_of_the_openai_package_is_known():
    kinds = set()
    for member in get_args(ResponseInputItemParam):
        for option in get_args(get_type_hints(member)["type"]):
            kinds |= {option} if isinstance(option, str) else set(get_args(option))
    fields = {"role": "user", "content": "a", "output": "a", "name": "f", "input": "a"}
    refused = set()
    for kind in kinds:
        try:
            messages_of({"type": kind, "current_time": "noon", **fields})
        except InvalidRequestError:
            refused.add(kind)
    assert len(kinds) > 30
    assert refused == {"item_reference", "compaction", "compaction_trigger"}


@pytest.mark.parametrize(
    ("item", "reason"),
    [
        ({"type": "item_reference", "id": "msg_1"}, "send the item itself"),
        ({"id": "msg_1"}, "send the item itself"),
        ({"type": "compaction", "encrypted_content": "a"}, "the items that it replaced"),
        ({"type": "mesage"}, "the type 'mesage' is not supported"),
        ({"type": ["message"]}, "type must be a string"),
        (said("usr", "Hi"), "role must be one of"),
        (said(["user"], "Hi"), "role must be one of"),
        ({"role": "user"}, "content must be"),
        ({"role": "assistant", "contnet": "Hi"}, "did you mean content"),
        (said("user", [IMAGE]), "'input_image' is not supported"),
        (tool("a"), "function_call_output items"),
        (turn(call("f", "{}")), "function_call_output items"),
        (called(5), "name must be a string"),
        (called("f", arguments=None, argumnets="{}"), "did you mean arguments"),
        (result(None) | {"content": "a"}, "goes in output"),
        (thought(content=[5]), "parts that have text"),
        (thought(encrypted_content="ferrule.v1.!"), "damaged"),
    ],
)
def test_a_bad_item_is_refused_with_its_index(item, reason):
    with pytest.raises(InvalidRequestError, match=rf"^input\[1\]: .*{reason}") as caught:
        messages_of(HELLO, item)
    assert caught.value.field == "input"
