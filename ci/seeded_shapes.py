"""Saves bfloat16 checkpoints of random weights, for `ferrule bench compare` where none downloads.

    .venv/bin/python -m ci.seeded_shapes FOLDER

They take 5 GB. Speed does not depend on the weights, so long as routing is even.
"""

import json
import sys
from pathlib import Path

import torch
import transformers

from tests.support.checkpoints import byte_tokenizer

DENSE = json.loads((Path(__file__).parent / "gpu/shapes/qwen3.5-0.8b/config.json").read_text())
EXPERTS = {
    "model_type": "qwen3_5_moe_text",
    "num_experts": 32,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
SHAPES = {"qwen3.5-0.8b": DENSE, "qwen3.5-moe-1.7b": DENSE | EXPERTS}


def main(folder):
    for name, settings in SHAPES.items():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(**settings)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model.save_pretrained(Path(folder) / name)
        byte_tokenizer().save_pretrained(Path(folder) / name)
        print(f"{name}: {model.num_parameters() / 1e9:.2f} billion parameters")


if __name__ == "__main__":
    main(*sys.argv[1:])
