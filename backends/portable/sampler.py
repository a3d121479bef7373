"""Sampling and logprobs in plain torch. Shapes never depend on values, so graphs can hold them."""

from typing import Any

import torch
from torch import Tensor

from ferrule.backends.portable.ops import Portable
from ferrule.backends.sdk import (
    FillTokens,
    LogprobRows,
    Logprobs,
    Op,
    Ops,
    PutRow,
    PutSparseRows,
    Sampler,
    SamplingRows,
    SlotState,
    SparseRows,
)
from ferrule.backends.sdk_torch import TorchDevice

_LOW_32 = 0xFFFFFFFF
_MASK_CHUNK_ROWS = 16
"""The masks unpacked at a time. Each bit takes a few bytes, which no memory plan reserves."""


class PortableSampler(Portable, Sampler[Tensor]):
    """The reference `Sampler`, which sorts each row for top-k and top-p."""

    device: TorchDevice

    def __call__(
        self, logits: Tensor, rows: SamplingRows[Tensor], state: SlotState[Tensor]
    ) -> tuple[Tensor, SlotState[Tensor]]:
        scores = self._apply_penalties(logits.float(), rows, state).nan_to_num(nan=-torch.inf)
        token_ids = scores.argmax(1)
        if self.device.may_have(rows.temperature > 0):
            token_ids = torch.where(
                rows.temperature > 0, self._gumbel_argmax(scores, rows), token_ids
            )
        state.history[rows.slots, token_ids] += 2
        state.last_tokens[rows.slots] = token_ids.int()
        return token_ids.int(), state

    def _apply_penalties(
        self, scores: Tensor, rows: SamplingRows[Tensor], state: SlotState[Tensor]
    ) -> Tensor:
        if self.device.may_have(rows.biased):
            scores = torch.where(rows.biased[:, None] > 0, scores + state.bias[rows.slots], scores)
        repetition = rows.repetition_penalty[:, None]
        frequency, presence = rows.frequency_penalty[:, None], rows.presence_penalty[:, None]
        if not self.device.may_have((repetition != 1) | (frequency != 0) | (presence != 0)):
            return scores
        history = state.history[rows.slots]
        repeated = torch.where(scores > 0, scores / repetition, scores * repetition)
        counts = history // 2
        scores = torch.where(history > 0, repeated, scores)
        return scores - frequency * counts - presence * (counts > 0)

    def _gumbel_argmax(self, scores: Tensor, rows: SamplingRows[Tensor]) -> Tensor:
        temperature = torch.where(rows.temperature > 0, rows.temperature, 1)[:, None]
        weights = ((scores - scores.amax(1, keepdim=True)) / temperature).exp()  # the best has 1
        threshold = rows.min_p[:, None]
        if self.device.may_have((rows.top_k < self.spec) | (rows.top_p < 1)):
            threshold = torch.maximum(
                threshold, _top_k_top_p_threshold(weights, rows.top_k, rows.top_p)
            )
        uniform = _uniform_noise(rows.noise_keys, self.spec)
        return torch.where(weights >= threshold, weights / -torch.log1p(-uniform), -1).argmax(1)


def _top_k_top_p_threshold(weights: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """Returns the lowest weight in each row that top-k and top-p keep, `[rows, 1]`."""
    ordered = weights.sort(1, descending=True).values
    kth = ordered.gather(1, top_k[:, None].long() - 1)
    mass = torch.where(ordered >= kth, ordered, 0).cumsum(1)
    last = (mass < top_p[:, None] * mass[:, -1:]).sum(1, keepdim=True)
    return torch.where(top_p[:, None] < 1, ordered.gather(1, last), kth)


def _uniform_noise(keys: Tensor, vocab_size: int) -> Tensor:
    """Returns the contract's `u` for each row and token, in int64 since torch lacks uint32 ops."""

    def fmix32(x: Tensor) -> Tensor:
        x = x & _LOW_32
        x = (x ^ (x >> 16)) * 0x85EBCA6B & _LOW_32
        x = (x ^ (x >> 13)) * 0xC2B2AE35 & _LOW_32
        return x ^ (x >> 16)

    tokens = torch.arange(vocab_size, device=keys.device)
    return (fmix32(fmix32(tokens ^ keys[:, :1]) + keys[:, 1:]).float() + 0.5) / 2**32


class PortableLogprobs(Portable, Logprobs[Tensor]):
    """The reference `Logprobs`: a float32 log-softmax and a top-k."""

    def __call__(self, logits: Tensor, targets: Tensor, top_counts: Tensor) -> LogprobRows[Tensor]:
        logprobs = logits.float().log_softmax(1)
        chosen = logprobs.gather(1, targets[:, None].long())
        top = logprobs.topk(self.spec.max_top, 1)
        ranks = 1 + (logprobs > chosen).sum(1)
        return LogprobRows(chosen[:, 0], ranks.int(), top.indices.int(), top.values)


class PortableFillTokens(Portable, FillTokens[Tensor]):
    """The reference `FillTokens`."""

    def __call__(self, token_ids: Tensor, last_tokens: Tensor) -> Tensor:
        return torch.where(token_ids < 0, last_tokens[(-1 - token_ids).clamp(min=0)], token_ids)


class PortablePutRow(Portable, PutRow[Tensor]):
    """The reference `PutRow`."""

    def __call__(self, table: Tensor, index: Tensor, row: Tensor) -> Tensor:
        table[index] = row
        return table


class PortablePutSparseRows(Portable, PutSparseRows[Tensor]):
    """Uploads token masks as bits, and unpacks them on the device."""

    @classmethod
    def why_unsupported(cls, spec: int, ops: Ops[Tensor]) -> str | None:
        is_replaced = ops.get(PutRow).name not in (cls.name, Portable.name)
        return "the device brings its own put_row in place of torch's" if is_replaced else None

    def __call__(self, table: Tensor, rows: SparseRows) -> Tensor:
        # Not every device takes empty arrays.
        entries = rows.entry_slots, rows.entry_tokens, rows.entry_values
        slots, masks, uploaded = self.device.upload(
            (rows.slots, rows.masks, entries if len(rows.entry_slots) else None)
        )
        if masks is None:
            table.index_fill_(0, slots.long(), 0)
        else:
            bits = 1 << torch.arange(32, dtype=torch.int32, device=table.device)
            chunks = zip(slots.split(_MASK_CHUNK_ROWS), masks.split(_MASK_CHUNK_ROWS), strict=True)
            for chunk_slots, words in chunks:
                banned = (words[:, :, None] & bits == 0).flatten(1)[:, : self.spec]
                table[chunk_slots] = torch.where(banned, -torch.inf, 0).to(table.dtype)
        if uploaded is not None:
            table[uploaded[:2]] = uploaded[2]
        return table


OPS: list[type[Op[Any, Any]]] = [
    PortableSampler,
    PortableLogprobs,
    PortableFillTokens,
    PortablePutRow,
    PortablePutSparseRows,
]
