"""Compares the real SmolLM3-3B with transformers: `.venv/bin/python -m ci.smollm3 [DEVICE]`.

It downloads 6 GB, and needs 14 GB of memory for the float32 reference.
"""

import sys
from pydoc_data.topics import topics

import transformers

from tests.support.engines import Reference, generate, greedy, open_engine

MODEL = "HuggingFaceTB/SmolLM3-3B"
TOLERANCES = {"float32": 0.002, "auto": 0.1}
"""The largest logprob error allowed for each `--dtype`."""
QUESTIONS = ["What is a ferrule?", f"Summarise this:\n{topics['specialnames'][:2400]}"]


def main(device="cpu"):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, enable_thinking=False
    ).input_ids
    outputs = {}
    for dtype in TOLERANCES:
        with open_engine(MODEL, device=device, dtype=dtype, max_model_len=2048) as engine:
            outputs[dtype] = generate(engine, prompts, greedy(24, logprobs=5, prompt_logprobs=0))
        del engine  # its weights and the next model's would not fit together
    reference, failures = Reference(MODEL), 0
    for dtype, tolerance in TOLERANCES.items():
        error = max(map(reference.largest_error, prompts, outputs[dtype]))
        failures += error >= tolerance
        reply = tokenizer.decode(outputs[dtype][0].token_ids)
        print(f"--dtype {dtype}: largest logprob error {error:.2g} (limit {tolerance}); {reply!r}")
    print(f"prompts of {', '.join(str(len(prompt)) for prompt in prompts)} tokens")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
