"""Drives real engines in token ids, and scores the same tokens with transformers."""

from contextlib import closing
from dataclasses import dataclass, field
from itertools import count
from random import Random

import torch
import transformers

from ferrule.core.config import EngineOptions
from ferrule.core.extra_inputs import ExtraInputs
from ferrule.core.request import Request
from ferrule.core.sampling import SamplingParams
from ferrule.core.startup import start_engine
from ferrule.frontend.checkpoint.resolve import resolve_config

_request_ids = count()


@dataclass
class Output:
    """The tokens and logprobs that one request produced."""

    token_ids: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list = field(default_factory=list)


class ForcedTokens:
    """A constraint that forces the output to be `token_ids`."""

    def __init__(self, token_ids):
        self.left = list(token_ids)

    def allowed_tokens(self):
        return (1 << self.left[0]).to_bytes(33, "little")

    def advance(self, token_id):
        self.left.pop(0)


def open_engine(model, plugins=None, **options):
    config = resolve_config(EngineOptions(model=str(model), **options), plugins)
    return closing(start_engine(config, plugins))


def greedy(max_tokens, **settings):
    return SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True, **settings)


def random_prompts(*lengths, vocab_size=259, seed=0):
    random = Random(seed)
    return [[random.randrange(vocab_size) for _ in range(length)] for length in lengths]


def generate(engine, prompts, params, constraint=None):
    """Runs the prompts together. `params` is one for all, or a list."""
    each = params if isinstance(params, list) else [params] * len(prompts)
    generations = {next(_request_ids): Output() for _ in prompts}
    for request_id, prompt, settings in zip(generations, prompts, each, strict=True):
        engine.add(Request(request_id, prompt, settings), constraint)
    for step in count():
        if not engine.has_work:
            break
        assert step < 20_000, "the engine makes no progress"
        for update in engine.step():
            generation = generations[update.request_id]
            generation.token_ids += update.token_ids
            generation.logprobs += update.logprobs or []
            generation.prompt_logprobs += update.prompt_logprobs or []
    assert engine.stats().num_blocks_held == 0
    return list(generations.values())


class Reference:
    """The same checkpoint run by transformers, to compare an engine with."""

    def __init__(self, model, dtype=torch.float32):
        (name,) = transformers.AutoConfig.from_pretrained(model).architectures
        if name.endswith("ForConditionalGeneration") or name == "Mistral4ForCausalLM":
            self.model = getattr(transformers, name).from_pretrained(model, dtype=dtype)
        else:
            self.model = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
        if getattr(self.model.config, "attn_logit_softcapping", None):
            self.model.set_attn_implementation("eager")  # the default ignores the cap
        for module in self.model.modules():
            if type(module).__name__ == "Mistral4Attention":  # as Mistral's own config has it
                module.scaling = module.qk_head_dim**-0.5

    @torch.no_grad()
    def logprobs(self, token_ids):
        """Returns the logprobs of the token that follows each position: [tokens, vocab]."""
        return (
            self.model(torch.tensor([token_ids]), use_cache=False).logits[0].float().log_softmax(-1)
        )

    def largest_error(self, prompt, generation):
        """Returns the largest error among an output's logprobs and its greedy choices."""
        expected = self.logprobs(prompt + generation.token_ids[:-1])
        entries = generation.prompt_logprobs + generation.logprobs
        assert [entry.token_id for entry in entries] == (prompt + generation.token_ids)[
            -len(entries) :
        ]
        errors = []
        for row, entry in zip(expected[-len(entries) :], entries, strict=True):
            reported = torch.tensor([entry.logprob, *entry.top_logprobs])
            errors.append((row[[entry.token_id, *entry.top_token_ids]] - reported).abs().max())
        for row, token_id in zip(expected[len(prompt) - 1 :], generation.token_ids, strict=True):
            errors.append((row.max() - row[token_id]) / 2)  # either of a near-tie may be off
        return float(torch.stack(errors).max())


def pool(engine, prompts, second_segments=None):
    """Runs the prompts together on a pooling engine, and returns a row for each."""
    rows = {next(_request_ids): None for _ in prompts}
    segments = second_segments or [None] * len(prompts)
    for request_id, prompt, second in zip(rows, prompts, segments, strict=True):
        engine.add(Request(request_id, prompt, None, extra_inputs=ExtraInputs(second)))
    while engine.has_work:
        for update in engine.step():
            assert rows[update.request_id] is None
            rows[update.request_id] = torch.frombuffer(
                bytearray(update.pooled), dtype=torch.float32
            )
    assert engine.stats().num_blocks_held == 0
    return torch.stack(list(rows.values()))
