"""Tests `ferrule compile`."""

import re
from contextlib import closing

import pytest

from ferrule.core.config import EngineOptions
from ferrule.core.errors import ConfigError
from ferrule.core.plugins import Plugins
from ferrule.distributed.launch import launch_engine
from ferrule.frontend.checkpoint.resolve import resolve_config
from tests.support import strict_backend
from tests.support.checkpoints import save_tiny_model
from tests.support.cli import run_cli
from tests.support.engines import Reference, generate, greedy, open_engine

DEVICE = strict_backend.NAME


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    plugins = Plugins.discover()
    plugins.add(DEVICE, strict_backend)
    monkeypatch.setattr(Plugins, "discover", lambda: plugins)
    monkeypatch.setenv("FERRULE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "graphs"


def test_a_servers_config_is_compiled_without_the_weights(tiny_llama, tmp_path, config, cache):
    bare = save_tiny_model(tmp_path / "bare")
    (bare / "model.safetensors").unlink()
    flags = config(f"device: {DEVICE}\nmax-num-seqs: 3\nport: 1\n").split()
    result = run_cli("compile", bare, *flags, "--load-format", "dummy")
    count = len(list(cache.iterdir()))
    assert re.search(
        rf"context of 512 tokens: {count} compiled and 0 loaded in .* {cache}\n", result.output
    )
    with open_engine(tiny_llama, device=DEVICE, max_num_seqs=3) as engine:
        assert engine.executor.describe()["graph cache"].startswith(f"0 compiled and {count} ")


def test_each_replica_is_compiled_for(tiny_llama):
    lines = run_cli("compile", tiny_llama, "--device", DEVICE, "-dp", 2).output.splitlines()
    assert [line[:10] for line in lines if " 0 loaded" in line] == ["replica 0:", "replica 1:"]


@pytest.mark.extended
def test_each_rank_compiles_the_graphs_that_it_serves_from(tiny_llama, cache):
    output = run_cli("compile", tiny_llama, "--device", DEVICE, "-tp", 2).output
    compiled = set(cache.iterdir())
    assert len(compiled) == 2 * int(re.search(r"(\d+) compiled", output)[1])
    options = EngineOptions(model=str(tiny_llama), device=DEVICE, tensor_parallel_size=2)
    with closing(launch_engine(resolve_config(options))) as engine:
        (result,) = generate(engine, [[1, 2]], greedy(3, logprobs=1, prompt_logprobs=1))
    assert set(cache.iterdir()) == compiled
    assert Reference(tiny_llama).largest_error([1, 2], result) < 2e-4


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--device", "cpu"], "device 'cpu' keeps no graphs on disk"),
        (["--device", DEVICE, "--enforce-eager"], "--enforce-eager captures no graphs"),
    ],
)
def test_nothing_to_compile_is_an_error_before_any_weights_are_sought(tmp_path, flags, message):
    (save_tiny_model(tmp_path) / "model.safetensors").unlink()
    with pytest.raises(ConfigError, match=message):
        run_cli("compile", tmp_path, *flags)


def test_a_cache_that_cannot_be_written_is_an_error(tiny_llama, cache):
    cache.parent.write_text("a file, not a folder")
    with pytest.raises(ConfigError, match=r"cannot be stored in .*FERRULE_CACHE_DIR"):
        run_cli("compile", tiny_llama, "--device", DEVICE)
