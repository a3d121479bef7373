"""The self-check's trial of graphs: requests that are served once by replay and once eagerly."""

import numpy as np

from ferrule.backends.runner.warmup import RunnerWarmup
from ferrule.core.contract.device import HostArray
from ferrule.core.request import Request
from ferrule.core.sampling import SamplingParams

_PROMPTS_AND_OUTPUTS = (5, 4), (3, 2)
"""Prompt and output lengths, which give a prefill, then decodes of two sequences and of one."""


def serve_trial_requests(context: RunnerWarmup) -> list[HostArray]:
    """Serves the self-check's requests, and returns each one's logprobs or pooled row."""
    engine, spec, rng = context.create_engine(), context.config.spec, np.random.default_rng(0)
    for request_id, (length, outputs) in enumerate(_PROMPTS_AND_OUTPUTS):
        length = max(1, min(length, context.settings.max_model_len - 1))
        forced, *prompt = rng.integers(spec.vocab_size, size=1 + length).tolist()
        # The bias fixes each token, so that a near tie cannot make the two runs diverge.
        params = SamplingParams(
            max_tokens=outputs,
            temperature=0,
            ignore_eos=True,
            logit_bias={forced: 100},
            logprobs=0,
            prompt_logprobs=0,
        )
        engine.add(Request(request_id, prompt, None if spec.pooling else params))
    values: list[list[float]] = [[] for _ in _PROMPTS_AND_OUTPUTS]
    while engine.has_work:
        for update in engine.step():
            scored = [*(update.prompt_logprobs or ()), *(update.logprobs or ())]
            values[update.request_id] += [entry.logprob for entry in scored]
            values[update.request_id] += np.frombuffer(update.pooled or b"", "<f4").tolist()
    # A request that fails may have no values. The 1 keeps its array from being empty.
    return [np.array(each or [1], np.float32) for each in values]
