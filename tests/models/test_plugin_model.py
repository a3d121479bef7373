"""Runs the example plugin model in docs/models.md."""

import json
import re
from pathlib import Path
from types import ModuleType

import torch
from safetensors.torch import save_file

from ferrule.core.plugins import Plugins
from tests.support.engines import generate, greedy, open_engine


def test_the_example_plugin_generates(tmp_path):
    docs, plugin = Path(__file__).parents[2] / "docs/models.md", ModuleType("bigram")
    exec(re.search(r"```python\n(from ferrule.*?)```", docs.read_text(), re.S)[1], vars(plugin))
    plugins = Plugins.discover()
    plugins.add("bigram", plugin)
    sizes = {"vocab_size": 8, "hidden_size": 8, "max_position_embeddings": 64}
    config = {"architectures": ["BigramForCausalLM"], **sizes}
    (tmp_path / "config.json").write_text(json.dumps(config))
    tensors = {"table": torch.eye(8), "head": torch.eye(8).roll(1, 0)}
    save_file(tensors, tmp_path / "model.safetensors")
    with open_engine(tmp_path, plugins, device="cpu") as engine:
        assert generate(engine, [[2, 5]], greedy(4))[0].token_ids == [6, 7, 0, 1]
