"""Tests that when activations overflow for one token, only the requests that hold it fail."""

from collections import defaultdict
from contextlib import closing

import pytest
import torch
from safetensors.torch import load_file, save_file

from ferrule.core.config import EngineOptions, PoolingSpec
from ferrule.core.request import Request
from ferrule.core.sampling import SamplingParams
from ferrule.core.startup import start_engine
from ferrule.frontend.checkpoint.resolve import resolve_config
from tests.support.checkpoints import save_tiny_model
from tests.support.engines import greedy, random_prompts

BAD_TOKEN = 258
on_each_device = pytest.mark.parametrize("device", ["cpu", "portable"])


def save_overflowing_model(folder, family="llama", matrix="v_proj"):
    """Saves a model in which only `BAD_TOKEN` has feature 0, which one matrix makes overflow."""
    path = save_tiny_model(folder, family, tie_word_embeddings=False) / "model.safetensors"
    tensors = load_file(path)
    tensors["model.embed_tokens.weight"][:, 0] = 100 * (torch.arange(259) == BAD_TOKEN)
    tensors[f"model.layers.0.self_attn.{matrix}.weight"][:, 0] = 3e38
    save_file(tensors, path, {"format": "pt"})
    return folder


@pytest.fixture(scope="module")
def overflowing_llama(tmp_path_factory):
    return save_overflowing_model(tmp_path_factory.mktemp("overflowing"))


def start(model, device, pooling=None, **options):
    config = resolve_config(
        EngineOptions(model=str(model), device=device, max_num_seqs=8, **options)
    )
    spec = config.spec.model_copy(update={"pooling": pooling})
    return closing(start_engine(config.model_copy(update={"spec": spec})))


def run(engine, *requests):
    """Runs requests together, and returns each one's tokens, pooled row and finish reason."""
    updates = defaultdict(list)
    for request_id, (prompt, params) in enumerate(requests):
        engine.add(Request(request_id, prompt, params))
    while engine.has_work:
        for update in engine.step():
            updates[update.request_id].append(update)
    assert engine.stats().num_blocks_held == 0
    return [
        (
            [token for update in own for token in update.token_ids],
            own[-1].pooled,
            own[-1].finish_reason,
        )
        for _, own in sorted(updates.items())
    ]


FAILED = [], None, "error"


@on_each_device
@pytest.mark.parametrize("overlap", [False, True])
def test_only_the_requests_that_overflow_fail(overflowing_llama, device, overlap):
    shared, other = random_prompts(17, 5, vocab_size=BAD_TOKEN)
    safe = greedy(4, logit_bias={BAD_TOKEN: -100})
    healthy = [(shared, safe), (other, safe)]
    with start(overflowing_llama, device, async_scheduling=overlap) as engine:
        alone = run(engine, *healthy)
        engine.reset_prefix_cache()
        failing = [
            ([*shared[:16], BAD_TOKEN], greedy(4)),  # it writes the block that `shared` then reads
            ([BAD_TOKEN], SamplingParams(top_p=0.5, logprobs=2, frequency_penalty=1)),
            ([5, BAD_TOKEN, 6], greedy(0, prompt_logprobs=1)),
        ]
        midway = other, greedy(4, logit_bias={BAD_TOKEN: 100})
        results = run(engine, *failing, midway, *healthy)
        assert results == [*[FAILED] * 3, ([BAD_TOKEN], None, "error"), *alone]
        assert run(engine, *healthy) == alone


@pytest.mark.parametrize("matrix", ["q_proj", "k_proj"])
@pytest.mark.parametrize(
    ("device", "attention"),
    [("cpu", None), ("portable", None), pytest.param("portable", "flex", marks=pytest.mark.slow)],
)
def test_attention_does_not_hide_scores_that_overflow(tmp_path, device, attention, matrix):
    model = save_overflowing_model(tmp_path, matrix=matrix)
    with start(model, device, attention_backend=attention) as engine:
        results = run(
            engine, ([BAD_TOKEN], greedy(2)), ([4], greedy(2, logit_bias={BAD_TOKEN: 100}))
        )
    assert results == [FAILED, ([BAD_TOKEN], None, "error")]


@on_each_device
def test_experts_take_rows_of_nan(tmp_path, device):
    with start(save_overflowing_model(tmp_path, "mixtral"), device) as engine:
        healthy = [1, 2, 3], greedy(2, logit_bias={BAD_TOKEN: -100})
        assert run(engine, ([4, BAD_TOKEN], greedy(2)), healthy) == [FAILED, *run(engine, healthy)]


@on_each_device
def test_only_the_pooled_row_that_overflows_fails(overflowing_llama, device):
    pooling = PoolingSpec(task="embed", mode="mean", causal=True, normalize=True)
    with start(overflowing_llama, device, pooling) as engine:
        failed, (_, row, reason) = run(engine, ([4, BAD_TOKEN], None), ([1, 2, 3], None))
    assert (failed, reason) == (FAILED, "stop")
    assert float(torch.frombuffer(bytearray(row), dtype=torch.float32).norm()) == pytest.approx(1)
