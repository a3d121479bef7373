"""Tests that `LLM` does no work at start-up that a first token does not need."""

import subprocess
import sys

import pytest
from transformers import PreTrainedTokenizerFast

from ferrule import LLM, FerruleError, SamplingParams

OPTIONS = {"device": "portable", "max_num_seqs": 4}
ONE_TOKEN = SamplingParams(max_tokens=1)


@pytest.mark.extended
def test_a_quiet_first_token_imports_no_terminal_or_server_library(tiny_llama):
    program = (
        "import sys; from ferrule import LLM, SamplingParams;"
        "llm = LLM(sys.argv[1], device='cpu');"
        "llm.generate('Hi', SamplingParams(max_tokens=1), use_tqdm=False);"
        "print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", program, tiny_llama], text=True)
    assert not {"rich.progress", "fastapi", "uvicorn", "zmq"} & set(modules.split())


def test_only_a_long_text_has_the_vocabulary_copied(tiny_llama, monkeypatch):
    original, copies = PreTrainedTokenizerFast.get_vocab, []
    monkeypatch.setattr(
        PreTrainedTokenizerFast, "get_vocab", lambda self: copies.append(1) or original(self)
    )
    with LLM(tiny_llama, max_model_len=16, **OPTIONS) as llm:
        llm.generate("Hi", ONE_TOKEN)
        assert not copies
        llm.generate("<start>" * 8, ONE_TOKEN)  # more characters than the context has tokens
        for _ in range(2):
            with pytest.raises(FerruleError, match="characters, which cannot fit"):
                llm.generate("a" * 10_000, ONE_TOKEN)
        assert len(copies) == 1
