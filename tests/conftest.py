import os
import signal

# Before anything imports Triton. To test on a GPU, set it to 0.
os.environ.setdefault("TRITON_INTERPRET", "1")
# XLA's optimiser would take most of the time that the JAX plugin's tests need.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")

import pytest
import torch

from ferrule.core.config import EngineOptions
from ferrule.frontend.tokenizer_loader import load_tokenizer
from tests.support.checkpoints import save_tiny_model

pytest_plugins = ["tests.support.shared_servers"]

# The test models are too small to share out, and idle torch threads spin against the engine's.
torch.set_num_threads(1)
# A shell's background job ignores Ctrl-C, and so would the servers that the tests send it to.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Gives the tests an empty on-disk cache, so that none reads the user's."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FERRULE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tiny-llama"))


@pytest.fixture(scope="session")
def byte_tokenizer(tiny_llama):
    return load_tokenizer(EngineOptions(model=str(tiny_llama)))
