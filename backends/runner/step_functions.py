"""The pure functions that a step is made of, each of which can be run eagerly or captured.

The body runs the model, the head computes logits and samples, and `score` takes prompt logprobs.
Before them, `put_rows` rewrites the slots' penalty history and bias.
"""

from dataclasses import replace
from typing import Generic, NamedTuple

from ferrule.backends.runner.model_caches import ModelCaches, SharedArrays
from ferrule.core.contract.device import A
from ferrule.core.contract.model import Model
from ferrule.core.contract.ops import Ops, TakeRows
from ferrule.core.contract.sampler import (
    FillTokens,
    LogprobRows,
    Logprobs,
    LogprobsSpec,
    Sampler,
    SamplingRows,
    SlotState,
)
from ferrule.core.contract.slot_rows import PutSparseRows
from ferrule.core.tree import Tree


class BodyState(NamedTuple, Generic[A]):
    """The device state that the body (the forward pass) takes and returns."""

    kv: tuple[Tree, ...]
    last_tokens: A


class ModelInputs(NamedTuple, Generic[A]):
    """The per-step inputs of a model's forward pass."""

    token_ids: A
    """The step's token ids, where `-1 - slot` stands for the token that the slot sampled last."""
    metas: tuple[Tree, ...]
    """The metadata for each of `ModelCaches.meta_users`."""
    prepared: Tree


def run_model(
    model: Model[A], caches: ModelCaches, params: Tree, kv: tuple[Tree, ...], inputs: ModelInputs[A]
) -> tuple[A, tuple[Tree, ...]]:
    """Runs the model's forward pass, and returns the hidden states and the caches' arrays."""
    metas = [inputs.metas[index] for index in caches.meta_indices]
    if not model.shares_caches:
        return model.forward(params, inputs.token_ids, kv, metas, inputs.prepared)
    by_layer = SharedArrays(list(kv), caches.array_indices)
    hidden, _ = model.forward(params, inputs.token_ids, by_layer, metas, inputs.prepared)
    return hidden, tuple(by_layer.arrays)


class BodyInputs(NamedTuple, Generic[A]):
    """The per-step inputs of the body, which runs the forward pass."""

    model: ModelInputs[A]
    sampled_rows: A | None
    """The indices of the tokens to sample from. None in a decode step, which samples all."""


class BodyOutputs(NamedTuple, Generic[A]):
    """The hidden states that the body (the forward pass) returns."""

    sampled_hidden: A
    hidden: A | None
    """Every token's hidden state, for prompt logprobs. None in decode and from `unscored_body`."""


class HeadInputs(NamedTuple, Generic[A]):
    """The per-row inputs of the head, which computes logits and samples."""

    sampling: SamplingRows[A]
    top_counts: A
    """The number of top logprobs for each row. A row that wants no logprobs has 0."""


class HeadOutputs(NamedTuple, Generic[A]):
    """The sampled tokens and their logprobs."""

    token_ids: A
    token_logprobs: A
    """Each sampled token's logprob, from which the host learns of logits that are not finite."""
    logprobs: LogprobRows[A] | None
    """The ranks and top logprobs, or None if no row wants them."""


class ScoreInputs(NamedTuple, Generic[A]):
    """A tile of prompt positions: their rows of the hidden states, and the tokens that follow."""

    rows: A
    targets: A
    top_counts: A


class StepFunctions(Generic[A]):
    """The functions of a generation step, from `(params, state, inputs)` to `(outputs, state)`."""

    def __init__(
        self, model: Model[A], caches: ModelCaches, ops: Ops[A], logprobs: LogprobsSpec
    ) -> None:
        self._model, self._caches = model, caches
        self._fill_tokens: FillTokens[A] = ops.get(FillTokens)
        self._take_rows: TakeRows[A] = ops.get(TakeRows)
        self._sampler: Sampler[A] = ops.get(Sampler, logprobs.vocab_size)
        self._logprobs: Logprobs[A] = ops.get(Logprobs, logprobs)
        # An op may list `max_top` tokens whether or not they are read.
        narrow = replace(logprobs, max_top=min(logprobs.max_top, 1))
        self._token_logprobs: Logprobs[A] = ops.get(Logprobs, narrow)
        self.put_sparse_rows: PutSparseRows[A] = ops.get(PutSparseRows, logprobs.vocab_size)

    def put_rows(self, params: Tree, state: A, inputs: Tree) -> tuple[None, A]:
        return None, self.put_sparse_rows(state, inputs)

    def body(
        self, params: Tree, state: BodyState[A], inputs: BodyInputs[A]
    ) -> tuple[BodyOutputs[A], BodyState[A]]:
        token_ids = self._fill_tokens(inputs.model.token_ids, state.last_tokens)
        filled = inputs.model._replace(token_ids=token_ids)
        hidden, kv = run_model(self._model, self._caches, params, state.kv, filled)
        state = BodyState(kv, state.last_tokens)
        if inputs.sampled_rows is None:
            return BodyOutputs(hidden, None), state
        return BodyOutputs(self._take_rows(hidden, inputs.sampled_rows), hidden), state

    def unscored_body(
        self, params: Tree, state: BodyState[A], inputs: BodyInputs[A]
    ) -> tuple[BodyOutputs[A], BodyState[A]]:
        """Runs the forward pass without returning all hidden states, which a graph would keep."""
        outputs, state = self.body(params, state, inputs)
        return outputs._replace(hidden=None), state

    def head(
        self, params: Tree, state: SlotState[A], inputs: tuple[A, HeadInputs[A]]
    ) -> tuple[HeadOutputs[A], SlotState[A]]:
        token_ids, scored, state = self._sample(self._token_logprobs, params, state, inputs)
        return HeadOutputs(token_ids, scored.logprobs, None), state

    def head_with_logprobs(
        self, params: Tree, state: SlotState[A], inputs: tuple[A, HeadInputs[A]]
    ) -> tuple[HeadOutputs[A], SlotState[A]]:
        token_ids, scored, state = self._sample(self._logprobs, params, state, inputs)
        return HeadOutputs(token_ids, scored.logprobs, scored), state

    def score(
        self, params: Tree, state: None, inputs: tuple[A, ScoreInputs[A]]
    ) -> tuple[LogprobRows[A], None]:
        hidden, tile = inputs
        logits = self._model.logits(params, self._take_rows(hidden, tile.rows))
        return self._logprobs(logits, tile.targets, tile.top_counts), state

    def _sample(
        self, score: Logprobs[A], params: Tree, state: SlotState[A], inputs: tuple[A, HeadInputs[A]]
    ) -> tuple[A, LogprobRows[A], SlotState[A]]:
        hidden, (sampling, top_counts) = inputs
        logits = self._model.logits(params, hidden)
        token_ids, state = self._sampler(logits, sampling, state)
        return token_ids, score(logits, token_ids, top_counts), state
