"""The sampling and logprob ops. Each spreads a row over many programs, then reduces in one."""

from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from ferrule.backends.cuda.kernels.logprobs import combine_chunks, summarize_chunks
from ferrule.backends.cuda.kernels.sampler import GROUP, choose_tokens, score_chunks, unpack_masks
from ferrule.backends.cuda.tiles import Tiles
from ferrule.backends.cuda.triton_op import TritonOp
from ferrule.backends.sdk import (
    LogprobRows,
    Logprobs,
    LogprobsSpec,
    Ops,
    PutSparseRows,
    Sampler,
    SamplingRows,
    SlotState,
    SparseRows,
)

_CHUNK_TILES = (
    Tiles(columns=4096, warps=8),
    Tiles(columns=2048, warps=4),
    Tiles(columns=8192, warps=16),
)
_CHOOSE_TILES, _COMBINE_TILES = Tiles(warps=16), Tiles(warps=1)
_GATHERED_GROUPS = 64
_MASK_WIDTH = 4096


def _chunk_tiles(op: TritonOp[Any], kernel: str, vocab: int) -> tuple[Tiles, int]:
    """Returns a vocabulary kernel's tiles, and the number of tokens in each program's chunk."""
    tiles = op.choose_tiles(kernel, str(vocab), _CHUNK_TILES)
    return tiles, max(GROUP.value, min(next_power_of_2(vocab), tiles.columns))


class TritonSampler(TritonOp[int], Sampler[Tensor]):
    """Samples in two launches, with no sort and no host sync."""

    def __init__(self, spec: int, ops: Ops[Tensor]) -> None:
        super().__init__(spec, ops)
        self._tiles, self._width = _chunk_tiles(self, "score_chunks", spec)

    def __call__(
        self, logits: Tensor, rows: SamplingRows[Tensor], state: SlotState[Tensor]
    ) -> tuple[Tensor, SlotState[Tensor]]:
        empty, (count, vocab) = self.runtime.empty, logits.shape
        groups, scores = cdiv(vocab, GROUP.value), empty((count, vocab), torch.float32)
        maxima, masses, gumbel_scores = (empty((count, groups), torch.float32) for _ in range(3))
        winners, group_list = (empty((count, groups), torch.int32) for _ in range(2))
        self.launch(
            score_chunks,
            (count, cdiv(vocab, self._width)),
            *(scores, maxima, masses, gumbel_scores, winners, logits, logits.stride(0)),
            *(rows.slots, rows.noise_keys, rows.biased),
            *(rows.repetition_penalty, rows.frequency_penalty, rows.presence_penalty),
            *(rows.temperature, state.history, state.bias),
            tiles=self._tiles,
            VOCAB=vocab,
            WIDTH=self._width,
        )
        token_ids, padded_groups = empty((count,), torch.int32), next_power_of_2(groups)
        self.launch(
            choose_tokens,
            (count,),
            *(token_ids, scores, maxima, masses, gumbel_scores, winners, group_list),
            *(rows.slots, rows.noise_keys, rows.temperature, rows.top_k, rows.top_p, rows.min_p),
            *(state.last_tokens, state.history),
            tiles=_CHOOSE_TILES,
            VOCAB=vocab,
            PADDED_GROUPS=padded_groups,
            GATHERED=min(padded_groups, _GATHERED_GROUPS),
            # Left alone, some assemblers stop at 64 registers and spill.
            **({} if self.is_cautious else {"maxnreg": 128}),
        )
        return token_ids, state


class TritonLogprobs(TritonOp[LogprobsSpec], Logprobs[Tensor]):
    """Computes logprobs in two launches: a summary of each chunk, and their combination."""

    def __init__(self, spec: LogprobsSpec, ops: Ops[Tensor]) -> None:
        super().__init__(spec, ops)
        self._tiles, self._width = _chunk_tiles(self, "summarize_chunks", spec.vocab_size)

    def __call__(self, logits: Tensor, targets: Tensor, top_counts: Tensor) -> LogprobRows[Tensor]:
        empty, (count, vocab), max_top = self.runtime.empty, logits.shape, self.spec.max_top
        chunks, chunk_top = cdiv(vocab, self._width), max(1, min(max_top, self._width))
        summaries = (
            *(empty((count, chunks), torch.float32) for _ in ("maxima", "masses")),
            empty((count, chunks), torch.int32),
            empty((count, chunks, chunk_top), torch.int32),
        )
        inputs = *summaries, logits, logits.stride(0), targets, top_counts, chunk_top
        sizes = {"VOCAB": vocab, "WIDTH": self._width}
        self.launch(summarize_chunks, (count, chunks), *inputs, tiles=self._tiles, **sizes)
        out = LogprobRows(
            logprobs=empty((count,), torch.float32),
            ranks=empty((count,), torch.int32),
            top_token_ids=empty((count, max_top), torch.int32),
            top_logprobs=empty((count, max_top), torch.float32),
        )
        self.launch(
            combine_chunks,
            (count,),
            *(out.logprobs, out.ranks, out.top_token_ids, out.top_logprobs, max_top, *inputs),
            tiles=_COMBINE_TILES,
            CHUNKS=chunks,
            PADDED_CHUNKS=next_power_of_2(chunks),
        )
        return out


class TritonPutSparseRows(TritonOp[int], PutSparseRows[Tensor]):
    """Rewrites rows of the sampler's state, unpacking token masks on the device."""

    def __call__(self, table: Tensor, rows: SparseRows[Tensor]) -> Tensor:
        slots, masks, entries = rows
        if masks is None:
            table.index_fill_(0, slots.long(), 0)
        else:
            grid = len(slots), cdiv(self.spec, _MASK_WIDTH)
            self.launch(unpack_masks, grid, table, slots, masks, VOCAB=self.spec, WIDTH=_MASK_WIDTH)
        if entries:
            table[entries[:2]] = entries[2]
        return table
