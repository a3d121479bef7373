"""Tests that the JAX plugin's second start loads its executables from disk."""

import subprocess
import sys

import jax
import pytest

from ferrule_jax.device import JaxDevice
from ferrule_jax.graphs import XlaCompiler
from tests.support.checkpoints import save_tiny_model
from tests.support.engines import Reference, generate, greedy, open_engine

pytestmark = pytest.mark.slow


def test_a_start_after_ferrule_compile_traces_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("FERRULE_CACHE_DIR", str(tmp_path / "cache"))
    model = save_tiny_model(tmp_path / "model", num_hidden_layers=1)
    flags = "--device=jax --max-num-seqs=1 --max-num-batched-tokens=8 --load-format=dummy"
    subprocess.run([sys.executable, "-m", "ferrule", "compile", model, *flags.split()], check=True)
    monkeypatch.setattr(XlaCompiler, "capture", lambda *_: pytest.fail("a graph was traced"))
    with open_engine(model, device="jax", max_num_seqs=1, max_num_batched_tokens=8) as engine:
        prompt, settings = list(range(20)), {"logprobs": 2, "prompt_logprobs": 2}
        (output,) = generate(engine, [prompt], greedy(4, **settings))
        (biased,) = generate(engine, [prompt], greedy(1, logit_bias={7: 100}))
    assert Reference(model).largest_error(prompt, output) < 2e-4
    assert biased.token_ids == [7]


def test_the_compilers_settings_are_in_the_fingerprint(monkeypatch):
    device = JaxDevice(jax.devices()[0])
    device.close()
    usual = device.fingerprint()
    with jax.default_matmul_precision("bfloat16"):
        assert device.fingerprint() != usual
    with jax.log_compiles():
        assert device.fingerprint() == usual
    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_math=true")
    assert device.fingerprint() != usual
