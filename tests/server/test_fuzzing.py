"""Fuzzes the server with schemathesis, from its OpenAPI schema. FUZZ_EXAMPLES sets the length."""

import json
import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from ferrule import SamplingParams
from tests.support.scripted_chat import TOOLS, VOCAB_SIZE, named, save_chat_model
from tests.support.servers import TIMEOUT, run_server

pytestmark = [pytest.mark.slow, pytest.mark.extended]

TEXT = {"type": "string", "minLength": 1, "maxLength": 12}
TOKENS = {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": VOCAB_SIZE - 1}}
SMALL = {"type": "integer", "minimum": 0, "maximum": 3}


def an_object(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


MESSAGE = an_object(role={"enum": ["user", "assistant", "developer", "tool"]}, content=TEXT)
PLAUSIBLE = {
    **SamplingParams.model_json_schema()["properties"],
    **dict.fromkeys(["min_tokens", "prompt_logprobs"], SMALL),
    **dict.fromkeys(["tokens", "stop_token_ids"], TOKENS),
    **dict.fromkeys(["max_tokens", "max_completion_tokens"], SMALL | {"minimum": 3, "maximum": 60}),
    "n": SMALL | {"minimum": 1},
    "prompt": {"anyOf": [TEXT, TOKENS | {"minItems": 1}]},
    "messages": {"type": "array", "items": MESSAGE, "minItems": 1, "maxItems": 3},
    "logit_bias": {"enum": [{str(token_id): 100} for token_id in range(255, VOCAB_SIZE)]},
    "structured_outputs": {"anyOf": [an_object(regex=TEXT), {"const": {"json_object": True}}]},
    "tools": {"const": [TOOLS[1], named("plain")]},
    "tool_choice": {"enum": ["auto", "none", "required", named("time")]},
    "reasoning_effort": {"enum": ["high", "none"]},
    "cache_salt": TEXT,
    "priority": SMALL,
    "truncate_prompt_tokens": SMALL | {"minimum": 1},
}
PLAUSIBLE.pop("logprobs")  # its type depends on the route

ARGUMENTS = {"enum": [{}, {"a": [1, None]}, "{", None]}


def block(kind, **properties):
    return an_object(type={"const": kind}, **properties)


def list_of(*alternatives):
    return {"type": "array", "items": {"anyOf": list(alternatives)}, "minItems": 1, "maxItems": 3}


def turn(role, *blocks):
    content = {"anyOf": [TEXT, list_of(block("text", text=TEXT), *blocks)]}
    return an_object(role={"const": role}, content=content)


PLAUSIBLE_BY_PATH = {
    "/v1/messages": {
        "messages": list_of(
            turn("system"),
            turn("user", block("tool_result", tool_use_id=TEXT, content=TEXT, is_error={})),
            turn(
                "assistant",
                block("thinking", thinking=TEXT, signature=TEXT),
                block("tool_use", id=TEXT, name=TEXT, input=ARGUMENTS),
            ),
        ),
        "system": TEXT,
        "tools": {"const": [{"name": "time", "strict": True}, {"type": "web_search_20250305"}]},
        "tool_choice": {"enum": [{"type": kind} for kind in ("auto", "any", "none")]},
        "thinking": block("enabled", budget_tokens=SMALL, display={"const": "omitted"}),
        "output_config": an_object(effort=PLAUSIBLE["reasoning_effort"]),
    },
    "/v1/responses": {
        "input": list_of(
            an_object(role={"enum": ["user", "assistant", "developer"]}, content=TEXT),
            block("function_call", call_id=TEXT, name=TEXT, arguments=ARGUMENTS),
            block("function_call_output", call_id=TEXT, output=TEXT),
        ),
        "max_output_tokens": PLAUSIBLE["max_tokens"],
        "tools": {"const": [{"type": "custom", "name": "time"}, {"type": "web_search"}]},
        "tool_choice": {"enum": ["auto", "none", "required"]},
        "text": {"const": {}},
    },
}
LEFT_OUT = {"model", "response_format", "output_format", "top_logprobs", "continue_final_message"}
LEFT_OUT |= {"functions", "function_call"}  # they clash with tools


@pytest.fixture(scope="module")
def fuzzed(tmp_path_factory):
    model = save_chat_model(tmp_path_factory.mktemp("fuzzed"), max_position_embeddings=600)
    with run_server(model, "--max-n", 4) as server:
        yield server


def fuzz(server, description, folder, *flags):
    (folder / "openapi.json").write_text(json.dumps(description))
    command = [Path(sys.executable).with_name("schemathesis"), "run", "openapi.json", *flags]
    command += ["--url", server.url, "--checks", "not_a_server_error", "--seed", "0"]
    command += ["--max-examples", os.environ.get("FUZZ_EXAMPLES", "40"), "--no-color"]
    command += ["--suppress-health-check", "all", "--generation-database", "none"]
    command += ["--request-timeout", str(TIMEOUT)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    print(done.stdout)
    assert done.returncode == 0, done.stderr
    server.wait_until_idle()
    assert "Traceback" not in server.log


def test_no_request_gets_a_5xx(fuzzed, tmp_path):
    description = fuzzed.http.get("/openapi.json").json()
    aliases = ["--exclude-path-regex", "^/(rerank|v2/rerank|score)$"]
    fuzz(fuzzed, description, tmp_path, "--phases", "examples,coverage,fuzzing", *aliases)


def test_no_request_that_reaches_the_engine_gets_a_5xx(fuzzed, tmp_path):
    """Narrows the schema to plausible values, since most random requests name an unknown model."""
    description = fuzzed.http.get("/openapi.json").json()
    for url, path in description["paths"].items():
        plausible = PLAUSIBLE | PLAUSIBLE_BY_PATH.get(re.sub(r"/\w+_tokens$", "", url), {})
        if body := path.get("post", {}).get("requestBody"):
            schema = body["content"]["application/json"]["schema"]
            schema["additionalProperties"] = False
            schema["properties"] = {
                name: plausible.get(name, field)
                for name, field in schema["properties"].items()
                if name not in LEFT_OUT
            }
    pooling = ["--exclude-path-regex", "embeddings|rerank|score"]  # fuzzed in pooling/
    fuzz(fuzzed, description, tmp_path, "--phases", "fuzzing", "--mode", "positive", *pooling)
    answered = Counter(re.findall(r'"POST (\S+) HTTP/1.1" 200', fuzzed.log))
    print(answered)
    urls = "/v1/completions", "/v1/chat/completions", *PLAUSIBLE_BY_PATH
    assert min(answered[url] for url in urls) >= 10
