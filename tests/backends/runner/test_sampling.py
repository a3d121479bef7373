"""Tests sampling through whole engines, on the native ops and on the portable ones."""

from collections import Counter

import numpy as np
import pytest
import torch

from ferrule.core.sampling import SamplingParams
from tests.support.engines import (
    ForcedTokens,
    Reference,
    generate,
    greedy,
    open_engine,
    random_prompts,
)

EOS = 2
PROMPT = random_prompts(30)[0]


@pytest.fixture(scope="module", params=["cpu", "portable"])
def engine(request, tiny_llama):
    with open_engine(tiny_llama, device=request.param, dtype="float32") as engine:
        yield engine


@pytest.fixture(scope="module")
def reference(tiny_llama):
    return Reference(tiny_llama)


def tokens(engine, params, prompt=PROMPT, constraint=None):
    return generate(engine, [prompt], params, constraint)[0].token_ids


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 1.8},
        {"repetition_penalty": 0.6},
        {"frequency_penalty": -0.4},
        {"presence_penalty": 2},
        {"logit_bias": {7: 4, 9: 3.5}},
        {"logit_bias": {7: 9}, "repetition_penalty": 1.5, "frequency_penalty": 1},
    ],
    ids=str,
)
def test_greedy_follows_bias_and_penalties(engine, reference, settings):
    params = greedy(40, **settings)
    output = tokens(engine, params)
    with torch.no_grad():
        logits = reference.model(torch.tensor([PROMPT + output])).logits[0, len(PROMPT) - 1 :]
    for index, token_id in enumerate(output):
        scores = logits[index].clone()
        for biased, bias in (params.logit_bias or {}).items():
            scores[biased] += bias
        for seen in set(PROMPT + output[:index]):
            scores[seen] *= params.repetition_penalty ** (-1 if scores[seen] > 0 else 1)
        for seen, count in Counter(output[:index]).items():
            scores[seen] -= params.frequency_penalty * count + params.presence_penalty
        assert token_id == scores.argmax()
    assert output != tokens(engine, greedy(40))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.5},
        {"top_k": 5},
        {"top_p": 0.4},
        {"min_p": 0.3},
        {"temperature": 2, "top_k": 30, "top_p": 0.5},
    ],
    ids=str,
)
def test_samples_follow_the_filtered_distribution(engine, reference, settings):
    draws, params = 1500, SamplingParams(max_tokens=1, **settings)
    expected = (reference.logprobs([5])[-1].double() / params.temperature).softmax(0).numpy()
    order = np.argsort(-expected)
    expected[order[params.top_k or len(order) :]] = 0
    mass_before = np.cumsum(expected[order]) - expected[order]
    expected[order[mass_before >= params.top_p * expected.sum()]] = 0
    expected[expected < params.min_p * expected.max()] = 0
    expected *= draws / expected.sum()

    each = [params.model_copy(update={"seed": seed}) for seed in range(draws)]
    sampled = [generation.token_ids[0] for generation in generate(engine, [[5]] * draws, each)]
    counts = np.bincount(sampled, minlength=len(expected))
    assert not counts[expected == 0].any()
    assert np.all(np.abs(counts - expected) <= 4 * np.sqrt(expected) + 2)


def test_a_seed_gives_the_same_tokens_on_both_backends_and_in_any_batch(engine, tiny_llama):
    params = SamplingParams(seed=7, max_tokens=30, top_k=100, top_p=0.95, ignore_eos=True)
    with open_engine(tiny_llama, device="portable") as other:
        alone = tokens(other, params)
    batch = [SamplingParams(max_tokens=20), params, greedy(9, presence_penalty=1)]
    assert generate(engine, [[3], PROMPT, [4, 5]], batch)[1].token_ids == alone
    assert tokens(engine, params.model_copy(update={"seed": 8})) != alone


def test_unseeded_requests_and_successive_steps_differ(engine):
    params = SamplingParams(temperature=1e3, max_tokens=20, ignore_eos=True)
    first, second = generate(engine, [PROMPT] * 2, params)
    assert first.token_ids != second.token_ids
    assert len(set(first.token_ids)) > 10


@pytest.mark.parametrize("min_tokens", [0, 1, 5])
def test_min_tokens_holds_off_the_stop_for_exactly_that_long(engine, min_tokens):
    params = SamplingParams(temperature=0, logit_bias={EOS: 100}, min_tokens=min_tokens)
    output = tokens(engine, params)
    assert output.index(EOS) == min_tokens == len(output) - 1


def test_a_slot_forgets_its_last_request(engine):
    plain = tokens(engine, greedy(10))
    tokens(engine, greedy(10, logit_bias={7: 100}, presence_penalty=2, min_tokens=9))
    assert tokens(engine, greedy(10)) == plain


def test_a_mask_decides_over_bias_and_min_tokens(engine):
    params = SamplingParams(logit_bias={7: 100}, min_tokens=10)
    assert tokens(engine, params, constraint=ForcedTokens([258, 0, 8, EOS])) == [258, 0, 8, EOS]


def test_logprobs_are_taken_before_the_filters(engine, reference):
    params = SamplingParams(top_k=1, logit_bias={7: 100}, logprobs=20, max_tokens=1)
    (entry,) = generate(engine, [PROMPT], params)[0].logprobs
    expected = reference.logprobs(PROMPT)[-1]
    assert entry.token_id == 7
    assert entry.logprob == pytest.approx(float(expected[7]), abs=1e-4)
    assert entry.rank == 1 + (expected > expected[7]).sum()
    assert entry.top_token_ids == expected.topk(20).indices.tolist()


def test_each_request_gets_only_the_logprobs_that_it_asked_for(engine):
    each = [greedy(2, logprobs=3), greedy(2), greedy(2, logprobs=0, prompt_logprobs=1)]
    three, none, zero = generate(engine, random_prompts(4, 70, 90), each)
    assert [len(entry.top_token_ids) for entry in three.logprobs] == [3, 3]
    assert all(entry.logprob == entry.top_logprobs[0] for entry in three.logprobs)
    assert none.logprobs == none.prompt_logprobs == three.prompt_logprobs == []
    assert [entry.top_token_ids for entry in zero.logprobs] == [[], []]
    assert [len(entry.top_token_ids) for entry in zero.prompt_logprobs] == [1] * 89
