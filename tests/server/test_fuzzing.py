"""schemathesis, from the server's own OpenAPI description. FUZZ_EXAMPLES makes the runs longer."""

import json
import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from ferrule import SamplingParams
from tests.support.scripted_chat import TOOLS, VOCAB_SIZE, named, save_talker
from tests.support.servers import PATIENCE, run_server

pytestmark = pytest.mark.slow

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
LEFT_OUT = {"model", "response_format", "top_logprobs", "continue_final_message"}
LEFT_OUT |= {"functions", "function_call"}  # they clash with tools


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    model = save_talker(tmp_path_factory.mktemp("fuzzed"), max_position_embeddings=600)
    with run_server(model, "--max-n", 4) as server:
        yield server


def fuzz(server, description, folder, *flags):
    (folder / "openapi.json").write_text(json.dumps(description))
    command = [Path(sys.executable).with_name("schemathesis"), "run", "openapi.json", *flags]
    command += ["--url", server.url, "--checks", "not_a_server_error", "--seed", "0"]
    command += ["--max-examples", os.environ.get("FUZZ_EXAMPLES", "40"), "--no-color"]
    command += ["--suppress-health-check", "all", "--generation-database", "none"]
    command += ["--request-timeout", str(PATIENCE)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    print(done.stdout)
    assert done.returncode == 0, done.stderr
    server.wait_until_idle()
    assert "Traceback" not in server.log


def test_no_request_gets_a_5xx(target, tmp_path):
    description = target.http.get("/openapi.json").json()
    aliases = ["--exclude-path-regex", "^/(rerank|v2/rerank|score)$"]
    fuzz(target, description, tmp_path, "--phases", "examples,coverage,fuzzing", *aliases)


def test_nor_does_one_that_is_plausible_enough_to_reach_the_engine(target, tmp_path):
    """From the description as it is, nearly all requests name a model that is not served."""
    description = target.http.get("/openapi.json").json()
    for path in description["paths"].values():
        if body := path.get("post", {}).get("requestBody"):
            schema = body["content"]["application/json"]["schema"]
            schema["additionalProperties"] = False
            schema["properties"] = {
                name: PLAUSIBLE.get(name, field)
                for name, field in schema["properties"].items()
                if name not in LEFT_OUT
            }
    pooling = ["--exclude-path-regex", "embeddings|rerank|score"]  # tests/pooling has their models
    fuzz(target, description, tmp_path, "--phases", "fuzzing", "--mode", "positive", *pooling)
    answered = Counter(re.findall(r'"POST (\S+) HTTP/1.1" 200', target.log))
    print(answered)
    assert min(answered["/v1/completions"], answered["/v1/chat/completions"]) >= 10
