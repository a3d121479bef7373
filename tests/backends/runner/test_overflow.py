"""Finite weights that overflow for one token: the requests that hold it fail, and no others."""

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

LOUD = 258
on_each_device = pytest.mark.parametrize("device", ["cpu", "portable"])


def save_loud_model(folder, family="llama", matrix="v_proj"):
    """Only `LOUD` has feature 0, which one matrix multiplies past float32's range."""
    path = save_tiny_model(folder, family, tie_word_embeddings=False) / "model.safetensors"
    tensors = load_file(path)
    tensors["model.embed_tokens.weight"][:, 0] = 100 * (torch.arange(259) == LOUD)
    tensors[f"model.layers.0.self_attn.{matrix}.weight"][:, 0] = 3e38
    save_file(tensors, path, {"format": "pt"})
    return folder


@pytest.fixture(scope="module")
def loud_llama(tmp_path_factory):
    return save_loud_model(tmp_path_factory.mktemp("loud"))


def open_loud(model, device, pooling=None, **options):
    config = resolve_config(
        EngineOptions(model=str(model), device=device, max_num_seqs=8, **options)
    )
    spec = config.spec.model_copy(update={"pooling": pooling})
    return closing(start_engine(config.model_copy(update={"spec": spec})))


def run(engine, *requests):
    """Each request's tokens, pooled row and finish reason."""
    updates = defaultdict(list)
    for request_id, (prompt, params) in enumerate(requests):
        engine.add(Request(request_id, prompt, params))
    while engine.has_work:
        for update in engine.step():
            updates[update.request_id].append(update)
    assert engine.stats().num_blocks_held == 0
    return [
        (
            [token for update in its for token in update.token_ids],
            its[-1].pooled,
            its[-1].finish_reason,
        )
        for _, its in sorted(updates.items())
    ]


FAILED = [], None, "error"


@on_each_device
@pytest.mark.parametrize("overlap", [False, True])
def test_only_the_requests_that_overflow_fail(loud_llama, device, overlap):
    shared, other = random_prompts(17, 5, vocab_size=LOUD)
    quiet = greedy(4, logit_bias={LOUD: -100})
    sound = [(shared, quiet), (other, quiet)]
    with open_loud(loud_llama, device, async_scheduling=overlap) as engine:
        alone = run(engine, *sound)
        engine.reset_prefix_cache()
        failing = [
            ([*shared[:16], LOUD], greedy(4)),  # it writes the block that `shared` then reads
            ([LOUD], SamplingParams(top_p=0.5, logprobs=2, frequency_penalty=1)),
            ([5, LOUD, 6], greedy(0, prompt_logprobs=1)),
        ]
        midway = other, greedy(4, logit_bias={LOUD: 100})
        results = run(engine, *failing, midway, *sound)
        assert results == [*[FAILED] * 3, ([LOUD], None, "error"), *alone]
        assert run(engine, *sound) == alone


@pytest.mark.parametrize("matrix", ["q_proj", "k_proj"])
@pytest.mark.parametrize(
    ("device", "attention"),
    [("cpu", None), ("portable", None), pytest.param("portable", "flex", marks=pytest.mark.slow)],
)
def test_attention_does_not_hide_scores_that_overflow(tmp_path, device, attention, matrix):
    model = save_loud_model(tmp_path, matrix=matrix)
    with open_loud(model, device, attention_backend=attention) as engine:
        results = run(engine, ([LOUD], greedy(2)), ([4], greedy(2, logit_bias={LOUD: 100})))
    assert results == [FAILED, ([LOUD], None, "error")]


@on_each_device
def test_experts_take_rows_of_nan(tmp_path, device):
    with open_loud(save_loud_model(tmp_path, "mixtral"), device) as engine:
        sound = [1, 2, 3], greedy(2, logit_bias={LOUD: -100})
        assert run(engine, ([4, LOUD], greedy(2)), sound) == [FAILED, *run(engine, sound)]


@on_each_device
def test_only_the_pooled_row_that_overflows_fails(loud_llama, device):
    pooling = PoolingSpec(task="embed", mode="mean", causal=True, normalize=True)
    with open_loud(loud_llama, device, pooling) as engine:
        failed, (_, row, reason) = run(engine, ([4, LOUD], None), ([1, 2, 3], None))
    assert (failed, reason) == (FAILED, "stop")
    assert float(torch.frombuffer(bytearray(row), dtype=torch.float32).norm()) == pytest.approx(1)
