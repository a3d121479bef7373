"""Records the engine's output for one request, and verifies it against the reference."""

from dataclasses import dataclass, field

import numpy as np

from ferrule.conformance.check import case, pluralize, require
from ferrule.conformance.reference import sampling
from ferrule.conformance.reference.base import Reference
from ferrule.conformance.reference.ops import log_softmax
from ferrule.core.contract.device import HostArray
from ferrule.core.request import RequestUpdate, TokenLogprobs
from ferrule.core.sampling import SamplingParams


@dataclass(eq=False, slots=True)
class RequestRecord:
    """One request and everything that the engine has returned for it."""

    request_id: int
    prompt: list[int]
    params: SamplingParams | None
    """The sampling parameters, or None for a pooling request."""
    second_segment: int | None = None
    masks: list[HostArray] = field(default_factory=list)
    """The allowed tokens for each output position, if the request has a constraint."""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprobs] = field(default_factory=list)
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)
    pooled: bytes | None = None
    num_cached_tokens: int = 0
    ended: bool = False
    steps: dict[int, str] = field(default_factory=dict)
    """A description of the step that first computed each position."""

    def extend(self, update: RequestUpdate) -> None:
        self.token_ids += update.token_ids
        self.logprobs += update.logprobs or []
        self.prompt_logprobs += update.prompt_logprobs or []
        self.num_cached_tokens = update.num_cached_tokens
        self.pooled = update.pooled
        self.ended = update.finish_reason is not None

    def verify(self, reference: Reference, tolerance: float) -> float:
        """Compares the output with the reference, and returns the largest error.

        The reference is fed the engine's own tokens, so a near-tie cannot make the two diverge.
        """
        if self.pooled is not None:
            return self._verify_pooled(np.frombuffer(self.pooled, "<f4"), reference, tolerance)
        if self.params is None or not self.token_ids:
            return 0
        params, tokens, first = self.params, self.prompt + self.token_ids, len(self.prompt) - 1
        with case(f"a prompt of {pluralize(len(self.prompt), 'token')}"):
            counts = len(self.prompt_logprobs), len(self.logprobs)
            wanted = (
                first * (params.prompt_logprobs is not None),
                len(self.token_ids) * (params.logprobs is not None),
            )
            require(counts == wanted, f"{wanted} prompt and output logprobs", counts)
            start, errors = 0 if self.prompt_logprobs else first, [0.0]
            logits = dict(enumerate(reference.logits(tokens[:-1], start), start))
            entries = dict(enumerate(self.prompt_logprobs)) | dict(enumerate(self.logprobs, first))
            for position in sorted({*entries, *range(first, len(tokens) - 1)}):
                with case(f"position {position}, in {self.steps[position]}"):
                    if position in entries:
                        top = params.prompt_logprobs if position < first else params.logprobs
                        expected, entry = log_softmax(logits[position]), entries[position]
                        target = tokens[position + 1]
                        errors.append(verify_logprobs(entry, expected, target, top or 0, tolerance))
                    if position >= first:
                        self._verify_token(params, position - first, logits[position], tolerance)
        return max(errors)

    def _verify_pooled(self, row: HostArray, reference: Reference, tolerance: float) -> float:
        expected, last = reference.pooled(self.prompt, self.second_segment), len(self.prompt) - 1
        with case(f"a prompt of {pluralize(last + 1, 'token')}, in {self.steps[last]}"):
            require(row.shape == expected.shape, f"a row of {len(expected)} values", len(row))
            # A lone score is on a logit's scale; an embedding has its own.
            scale = float(np.sqrt(np.mean(expected**2))) if len(row) > 1 else 1
            errors = abs(row - expected) / scale
            at = errors.argmax()
            wanted = f"row[{at}] = {expected[at]:.6g} ± {tolerance * scale:.2g}"
            require(errors[at] <= tolerance, wanted, f"{row[at]:.6g}")
        return float(errors[at])

    def _verify_token(
        self, params: SamplingParams, index: int, logits: HostArray, tolerance: float
    ) -> None:
        token = self.token_ids[index]
        scores = sampling.apply_penalties(logits, params, self.prompt, self.token_ids[:index])
        if index < params.min_tokens:
            scores[list(params.stop_token_ids)] = -np.inf
        if self.masks:
            scores[~self.masks[index]] = -np.inf
        top_k = 1 if params.is_greedy else params.top_k if params.top_k > 0 else len(scores)
        penalty = params.repetition_penalty
        slack = 2 * tolerance * max(penalty, 1 / penalty)  # both compared scores may be off
        require(
            scores[token] >= np.sort(scores)[-top_k] - slack and scores[token] > -np.inf,
            f"token {scores.argmax()}" if top_k == 1 else f"an allowed token of the top {top_k}",
            f"token {token}, which scores {scores.max() - scores[token]:.3g} below the best",
        )


def verify_logprobs(
    entry: TokenLogprobs, expected: HostArray, target: int, top: int, tolerance: float
) -> float:
    """Compares one position with the logprobs of all tokens, and returns the largest error."""
    require(entry.token_id == target, f"the logprob of token {target}", f"token {entry.token_id}")
    ids, values = entry.top_token_ids, entry.top_logprobs
    valid = len(ids) == len(values) == len({i for i in ids if 0 <= i < len(expected)}) == top
    require(valid, f"{top} different top tokens", ids)
    errors = []
    for token, value in zip([target, *ids], [entry.logprob, *values], strict=True):
        errors.append(float(abs(value - expected[token])))
        wanted = f"logprob {expected[token]:.6f} ± {tolerance:.2g} for token {token}"
        require(errors[-1] <= tolerance, wanted, f"{value:.6f}")
    best = np.argsort(-expected)[:top]
    in_order = values == sorted(values, reverse=True)
    is_top = np.all(expected[ids] >= expected[best] - 2 * tolerance)
    require(in_order and is_top, f"the top tokens {best.tolist()}, likeliest first", ids)
    if target in ids:
        listed = values[ids.index(target)]
        cause = "the two are computed apart; evaluation harnesses compare them with =="
        require(listed == entry.logprob, f"{entry.logprob!r} among the top too", listed, cause)
    low, high = (1 + np.sum(expected > expected[target] + s * tolerance) for s in (2, -2))
    require(low <= entry.rank < high, f"a rank from {low} to {high - 1}", entry.rank)
    return max(errors)
