"""Checks sampling through the engine. The `ops` tier checks the sampler op alone."""

from typing import Any

import numpy as np

from ferrule.conformance.backend_under_test import BackendUnderTest
from ferrule.conformance.check import Checks, NotClaimed, case, require
from ferrule.conformance.harness.traffic import ascending_tokens, greedy, uniform_sampling
from ferrule.conformance.reference import sampling as reference
from ferrule.core.sampling import SamplingParams

checks = Checks("sampling")


@checks.add(
    "distribution",
    rule="over many seeds, the engine draws each token as often as its probability says",
    cause="the noise is not exponential, or the temperature or a filter is misapplied",
)
def distribution(target: BackendUnderTest) -> str:
    target.profile.require_full()
    traffic, num_draws = target.traffic(), 1000
    prompt = traffic.prompt(1)
    logits = traffic.harness.reference.logits(prompt)[0]
    # The bias sets seven tokens so far apart that no precision blurs a filter's edge.
    bias = {token: 30 - 0.6 * token - logits[token] for token in range(7)}
    settings: dict[str, Any] = {"temperature": 1.5, "top_k": 6, "top_p": 0.9, "logit_bias": bias}
    params = SamplingParams(**settings)
    probs = reference.distribution(reference.apply_penalties(logits, params, prompt, []), params)
    drawn = [
        traffic.add(prompt, SamplingParams(max_tokens=1, seed=seed, **settings))
        for seed in range(num_draws)
    ]
    traffic.until(lambda: all(each.ended for each in drawn), "the draws")
    counts = np.bincount([each.token_ids[0] for each in drawn], minlength=len(probs))
    for token, (count, prob) in enumerate(zip(counts, probs, strict=True)):
        mean, slack = num_draws * prob, 4.5 * np.sqrt(num_draws * prob * (1 - prob))
        wanted = f"token {token} in {mean:.0f} ± {slack:.0f} of {num_draws} draws"
        require(abs(count - mean) <= slack, wanted, count)
    return f"{num_draws} draws"


@checks.add(
    "filters",
    rule="top-k, top-p and min-p each keep all that they should of many equally likely tokens",
    cause="a filter is ignored, or looks only at a fixed number of candidates",
)
def filters(target: BackendUnderTest) -> str:
    target.profile.require_full()
    traffic, num_draws = target.traffic(), 120
    prompt = traffic.prompt(1)
    logits = traffic.harness.reference.logits(prompt)[0]
    # The bias ranks the tokens by id, and the temperature then makes them nearly equal.
    bias = {token: 80 - 0.6 * token - logit for token, logit in enumerate(logits)}
    for name, value in (("top_k", 150), ("top_p", 0.8), ("min_p", 0.65)):
        settings: dict[str, Any] = {"temperature": 200, "logit_bias": bias, name: value}
        params = SamplingParams(**settings)
        scores = reference.apply_penalties(logits, params, prompt, [])
        last = int(reference.filter_mask(scores, params).sum()) - 1
        drawn = [
            traffic.add(prompt, SamplingParams(max_tokens=1, seed=seed, **settings))
            for seed in range(num_draws)
        ]
        while traffic.engine.has_work:
            traffic.step()
        traffic.discard()
        highest = max(each.token_ids[0] for each in drawn)
        with case(f"{name}={value}, which keeps tokens 0 to {last}"):
            wanted = f"a highest of {num_draws} draws from {last * 3 // 4} to {last + 1}"
            require(last * 3 // 4 <= highest <= last + 1, wanted, highest)
    return f"{num_draws} draws with each"


@checks.add(
    "requests",
    rule="each request gets its own bias, penalties, `min_tokens` and mask, also in a used slot",
    cause="a slot's rows are not rebuilt on admission, or a step's token is not counted",
)
def requests(target: BackendUnderTest) -> str:
    traffic, count = target.traffic(), target.profile.output_tokens
    for _ in range(target.profile.pick(1, 2)):
        traffic.add([1, 2, 11], ascending_tokens(count))
        traffic.add(
            2, ascending_tokens(count, repetition_penalty=1, stop_token_ids=[10], min_tokens=2)
        )
        traffic.add(3, greedy(count, frequency_penalty=-2, presence_penalty=-1))
        traffic.add(1, greedy(count), constrained=True)
        traffic.add(2, greedy(target.profile.pick(1, count)))
    traffic.finish()
    return traffic.summary()


@checks.add(
    "logprobs",
    rule="logprobs are the model's own, from before bias, penalties and filters, for prompts too",
    cause="they are taken from the sampler's adjusted scores, or a prompt's are shifted by one",
)
def logprobs(target: BackendUnderTest) -> str:
    traffic = target.traffic()
    traffic.add(1, ascending_tokens(2, temperature=0.5, top_k=2, logprobs=5))
    traffic.add(4, greedy(1, logprobs=0, prompt_logprobs=3))
    traffic.add(2, greedy(2, logprobs=None))
    if target.profile.is_full:
        longest, max_logprobs = (
            traffic.harness.settings.max_model_len - 1,
            traffic.harness.settings.max_logprobs,
        )
        traffic.add(longest, greedy(1, logprobs=max_logprobs, prompt_logprobs=max_logprobs))
    traffic.finish()
    return traffic.summary()


@checks.add(
    "seeds",
    rule="a seed gives the same tokens in any row, slot and batch, and other seeds give others",
    cause="the noise depends on the row or the slot, or on a generator that all requests share",
)
def seeds(target: BackendUnderTest) -> str:
    traffic, count = target.traffic(), target.profile.output_tokens
    prompt, outputs = traffic.prompt(2), dict[int, list[int]]()
    for order in target.profile.cases([[1, 2, 3], [3, 1]], [[2], [9, 8, 7, 6, 3, 2, 1]]):
        added = {seed: traffic.add(prompt, uniform_sampling(count, seed=seed)) for seed in order}
        traffic.finish()
        for seed, record in added.items():
            first = outputs.setdefault(seed, record.token_ids)
            with case(f"seed {seed} among {order}"):
                require(record.token_ids == first, f"{first}, as before", record.token_ids)
    different = len(set(map(tuple, outputs.values())))
    require(different == len(outputs), "other tokens for each seed", outputs)
    return f"{len(outputs)} seeds"


@checks.add(
    "held-results",
    rule="a step's tokens and logprobs are its own, though the next is submitted before the wait",
    cause="`result` reads a buffer or a request list that the next step has already changed",
)
def held_results(target: BackendUnderTest) -> str:
    target.require_overlap()
    traffic = target.traffic(overlap=True)
    # More requests than slots, ending at different steps: rows move while a result is pending.
    for index in range(traffic.harness.settings.limits.capacity + target.profile.pick(1, 8)):
        traffic.add(1 + index % 2, greedy(1 + index * 2 % 3, logprobs=(3, None, 0, 1)[index % 4]))
    if target.profile.is_full:  # each chunk's scores are a further download, or several
        traffic.add(traffic.harness.settings.max_model_len - 1, greedy(1, prompt_logprobs=1))
    traffic.finish()
    return traffic.summary()


@checks.add(
    "late-masks",
    rule="masks that follow their step restrict its rows, and the other rows are sampled as ever",
    cause="`sample` uses the masks of the step before, or the hidden states do not last until it",
)
def late_masks(target: BackendUnderTest) -> str:
    target.require_overlap()
    traffic, count = target.traffic(overlap=True), target.profile.output_tokens
    if not traffic.takes_late_masks:
        raise NotClaimed("`takes_late_masks` is false")
    traffic.add(2, greedy(count), constrained=True)
    traffic.add(1, ascending_tokens(count))
    traffic.step()
    traffic.add(3, greedy(count - 1, prompt_logprobs=1), constrained=True)
    traffic.finish()
    late = sum(plan.masks_follow for plan in traffic.plans)
    return f"late masks in {late} of {traffic.summary()}"
