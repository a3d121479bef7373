"""Fixtures for two servers that start on first use and serve all the tests of a session."""

import json

import pytest

from tests.support.checkpoints import save_tiny_model
from tests.support.scripted_chat import save_chat_model
from tests.support.servers import checked_after_test, run_server

GUARDED_CONFIG = """
device: portable
max-num-seqs: 4
served_model_name: guarded
api-key: [first-key, second-key]
allowed-origins: [https://friend.example]
root-path: /llm
max-body-bytes: 1M
max-json-depth: 16
max-n: 8
max-stop-strings: 2
max-stop-length: 4
max-num-queued-reqs: 12
client-timeout: 2
grammar-timeout: 1
override-generation-config: {max_new_tokens: 300}
"""


@pytest.fixture(scope="session")
def endless_llama(tmp_path_factory):
    """A tiny checkpoint whose context takes far longer to fill than any test waits."""
    return save_tiny_model(tmp_path_factory.mktemp("endless"), max_position_embeddings=2**18)


@pytest.fixture(scope="session")
def shared_server(endless_llama):
    names = ["--served-model-name", "tiny", "org/alias"]
    with run_server(endless_llama, "--device", "portable", "--max-num-seqs", "4", *names) as server:
        yield server


@pytest.fixture(scope="session")
def shared_guarded(tmp_path_factory):
    folder = save_chat_model(tmp_path_factory.mktemp("guarded"), max_position_embeddings=2**18)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 2, "top_k": 1}))
    (folder / "server.yaml").write_text(GUARDED_CONFIG)
    with run_server(folder, "--config", folder / "server.yaml", api_key="second-key") as server:
        yield server


@pytest.fixture
def server(shared_server):
    """A server with default limits and no key, on a model without tools or reasoning."""
    yield from checked_after_test(shared_server)


@pytest.fixture
def guarded(shared_guarded):
    """A server with keys and low limits, on a greedy model that reasons and calls tools."""
    yield from checked_after_test(shared_guarded)
