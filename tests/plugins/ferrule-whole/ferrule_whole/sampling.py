"""Sampling and logprobs on the host, which a backend with its own executor must provide."""

import numpy as np
import torch
from torch import Tensor

from ferrule.backends.sdk import Admission, SamplingParams, TokenLogprobs


def score(logits: Tensor, token_id: int, num_top: int) -> TokenLogprobs:
    logprobs = logits.log_softmax(0)
    top, own = logprobs.topk(num_top), logprobs[token_id]
    rank = 1 + int((logprobs > own).sum())
    return TokenLogprobs(token_id, float(own), rank, top.indices.tolist(), top.values.tolist())


def sample(logits: Tensor, admission: Admission, token_ids: list[int], mask: bytes | None) -> int:
    params, output = admission.params, token_ids[admission.num_prompt_tokens :]
    scores = _penalised(logits, params, token_ids, output)
    if mask is not None:
        bits = np.unpackbits(np.frombuffer(mask, np.uint8), count=len(scores), bitorder="little")
        scores[torch.from_numpy(bits == 0)] = -torch.inf
    if len(output) < params.min_tokens:
        without_stops = scores.clone()
        without_stops[list(admission.stop_token_ids)] = -torch.inf
        if without_stops.isfinite().any():  # else a stop is all that the mask allows
            scores = without_stops
    if params.is_greedy:
        return int(scores.argmax())
    # No generator outlives the call, so neither the batch nor a preemption changes the draw.
    noise = np.random.default_rng([admission.seed, len(token_ids)]).exponential(size=len(scores))
    probs = _filtered((scores / params.temperature).softmax(0), params)
    return int((probs / torch.from_numpy(noise)).argmax())


def _penalised(
    logits: Tensor, params: SamplingParams, token_ids: list[int], output: list[int]
) -> Tensor:
    scores = logits.to(torch.float64, copy=True)
    for token_id, bias in (params.logit_bias or {}).items():
        scores[token_id] += bias
    seen = list(set(token_ids))
    scores[seen] *= params.repetition_penalty ** -scores[seen].sign()
    counts = torch.tensor(output, dtype=torch.int64).bincount(minlength=len(scores))
    return scores - params.frequency_penalty * counts - params.presence_penalty * (counts > 0)


def _filtered(probs: Tensor, params: SamplingParams) -> Tensor:
    kept = probs.sort(descending=True).values
    if params.top_k > 0:
        kept = kept[kept >= kept[: params.top_k][-1]]
    if params.top_p < 1:
        kept = kept[kept.cumsum(0) - kept < params.top_p * kept.sum()]
    return probs * (probs >= max(kept[-1], params.min_p * kept[0]))
