"""The recurrent ops: the short convolution, and linear attention by either rule."""

from math import prod
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from ferrule.backends.cuda.kernels import linear_attention as kernels
from ferrule.backends.cuda.kernels.conv import convolve
from ferrule.backends.cuda.kernels.rowwise import ACTIVATIONS
from ferrule.backends.cuda.runs import chunk_runs, list_runs, tile_runs, with_padding_run
from ferrule.backends.cuda.tiles import Tiles
from ferrule.backends.cuda.triton_op import TritonOp
from ferrule.backends.sdk import (
    HostArray,
    LinearAttention,
    LinearAttentionParams,
    LinearAttentionSpec,
    Ops,
    ShortConv,
    ShortConvParams,
    ShortConvSpec,
    StateBatch,
)
from ferrule.backends.sdk_torch import torch_dtype

A = TypeVar("A")

_CONV_DECODE, _CONV_MIXED = Tiles(rows=1, columns=512), Tiles(rows=16, columns=256)
# Rows are the tokens of a chunk, and columns are the value features of one program.
_TOKEN_TILES = Tiles(columns=32), Tiles(columns=16), Tiles(columns=64, warps=8)
_CHUNK_TILES = Tiles(64, 32, 1, 4, 2), Tiles(64, 64, 1, 4, 2), Tiles(32, 32, 1, 4, 3)
_SHORT_CHUNK_TILES = Tiles(32, 32, 1, 4, 2), Tiles(32, 32, 1, 4, 3), Tiles(32, 16, 1, 4, 3)
"""The tiles where longer chunks would spill: in float16, and on any chip but sm_90."""
_CAUTIOUS = Tiles(rows=16, columns=16, warps=8)
_TYPICAL_PREFILLS = 8
_FLOAT32_PRODUCTS = {"bfloat16": "tf32", "float16": "tf32x3", "float32": "ieee"}
"""Triton's `input_precision` for float32 operands: the cheapest that is finer than each type."""


class ConvMeta(NamedTuple, Generic[A]):
    """A step's table of tiles, under the name of its kind of step."""

    decode: A | None = None
    mixed: A | None = None


class TritonShortConv(TritonOp[ShortConvSpec], ShortConv[Tensor]):
    """The `ShortConv`, in one launch. Its state is inputs, and so keeps their type."""

    @classmethod
    def why_unsupported(cls, spec: ShortConvSpec, ops: Ops[Tensor]) -> str | None:
        if spec.kernel_size > _CONV_MIXED.rows:  # only a run's first tile may read its state
            return f"it has at most {_CONV_MIXED.rows} taps"
        return None if spec.activation in ACTIVATIONS else f"it has no {spec.activation}"

    def bytes_per_block(self) -> int:
        itemsize = torch_dtype(self.precision.activations).itemsize
        return (self.spec.kernel_size - 1) * self.spec.channels * itemsize

    def allocate(self, num_blocks: int) -> Tensor:
        shape = num_blocks, self.spec.kernel_size - 1, self.spec.channels
        return self.device.zeros(shape, self.precision.activations)

    def prepare(self, batch: StateBatch) -> ConvMeta[HostArray]:
        shape, rows = batch.shape, _CONV_MIXED.rows
        runs = list_runs(with_padding_run(batch.layout, shape.tokens))
        if shape.decode_only:
            return ConvMeta(decode=tile_runs(runs, 1).table(shape.tokens))
        capacity = min(shape.tokens, shape.tokens // rows + shape.sequences + 1)
        return ConvMeta(mixed=tile_runs(runs, rows).table(capacity))

    def __call__(
        self, params: ShortConvParams[Tensor], x: Tensor, state: Tensor, meta: ConvMeta[Tensor]
    ) -> tuple[Tensor, Tensor]:
        spec, out = self.spec, self.runtime.empty(x.shape, x.dtype)
        runs = meta.decode if meta.mixed is None else meta.mixed
        tiles = _CONV_DECODE if meta.mixed is None else _CONV_MIXED
        assert runs is not None
        self.launch(
            convolve,
            (len(runs), cdiv(spec.channels, tiles.columns)),
            *(out, state, x, x.stride(0), params.weight.contiguous(), params.bias, runs),
            CHANNELS=spec.channels,
            TAPS=spec.kernel_size,
            FUNCTION=spec.activation,
            ROWS=tiles.rows,
            COLUMNS=tiles.columns,
            PADDED_KEPT=next_power_of_2(spec.kernel_size - 1),
        )
        return out, state


class ScanMeta(NamedTuple, Generic[A]):
    """A step's tables of `Runs` for linear attention. A decode-only step has just the first."""

    decodes: A
    """The sequences that have one token."""
    prompts: A | None = None
    """The others, longest first."""
    chunks: A | None = None


class ScanInputs(NamedTuple):
    """What the kernels read of a layer. The delta rule has `b`, and Mamba2 has `skip`."""

    qkv: Tensor
    a: Tensor
    b: Tensor | None
    qkv_stride: int
    a_stride: int
    b_stride: int
    decay_rate: Tensor
    dt_bias: Tensor
    skip: Tensor | None


class ChunkTerms(NamedTuple):
    """The terms that `kernels/linear_attention.py` defines, by token and then value head."""

    mix: Tensor
    """A token's row of its chunk's matrix, in the type that the tensor cores are given."""
    solve: Tensor | None
    q_factor: Tensor
    k_factor: Tensor
    end_factor: Tensor
    decay: Tensor
    """The decay from the chunk's start, up to and including the token."""


class TritonLinearAttention(TritonOp[LinearAttentionSpec], LinearAttention[Tensor]):
    """Linear attention: a step of the rule for each decode row, and chunked matmuls for prompts."""

    def __init__(self, spec: LinearAttentionSpec, ops: Ops[Tensor]) -> None:
        super().__init__(spec, ops)
        self._state_shape = spec.num_value_heads, spec.value_size, spec.key_size
        self._padded_key: int = max(16, next_power_of_2(spec.key_size))
        dtype, chip = self.precision.activations, self.runtime.chip
        has_room = dtype == "bfloat16" and chip.architecture == 90 and spec.key_size <= 128
        chunked = _CHUNK_TILES if has_room else _SHORT_CHUNK_TILES
        shape = f"{spec.rule}, {spec.num_value_heads} heads of {spec.key_size} x {spec.value_size}"
        self._token_tiles = self.choose_tiles("advance_tokens", shape, _TOKEN_TILES, _CAUTIOUS)
        self._chunk_tiles = self.choose_tiles(
            "scan_chunks", shape, [_CAUTIOUS] if dtype == "float32" else chunked, _CAUTIOUS
        )

    @classmethod
    def why_unsupported(cls, spec: LinearAttentionSpec, ops: Ops[Tensor]) -> str | None:
        return f"key size {spec.key_size} is over 256" if spec.key_size > 256 else None

    def bytes_per_block(self) -> int:
        return 4 * prod(self._state_shape)

    def allocate(self, num_blocks: int) -> Tensor:
        return self.device.zeros((num_blocks, *self._state_shape), "float32")

    def prepare(self, batch: StateBatch) -> ScanMeta[HostArray]:
        shape, size = batch.shape, self._chunk_tiles.rows
        if shape.decode_only:  # each padding row is a run with no blocks, so its output is written
            rows = tile_runs(list_runs(with_padding_run(batch.layout, shape.tokens)), 1)
            rows = rows._replace(first_token=rows.first_token + rows.offset)
            return ScanMeta(rows.table(shape.tokens))
        runs = list_runs(batch.layout)
        by_length = runs.take((-runs.num_tokens).argsort(kind="stable"))
        prompts = by_length.take(by_length.num_tokens > 1)
        most = min(shape.sequences, cdiv(shape.tokens, 2))
        return ScanMeta(
            decodes=runs.take(runs.num_tokens == 1).table(shape.sequences),
            prompts=prompts.table(most),
            # A prompt has a short chunk at its end, and may have another before its snapshot.
            chunks=chunk_runs(prompts, size).table(shape.tokens // size + 2 * most),
        )

    def __call__(
        self,
        params: LinearAttentionParams[Tensor],
        qkv: Tensor,
        a: Tensor,
        b: Tensor | None,
        state: Tensor,
        meta: ScanMeta[Tensor],
    ) -> tuple[Tensor, Tensor]:
        strides = qkv.stride(0), a.stride(0), 0 if b is None else b.stride(0)
        inputs = ScanInputs(qkv, a, b, *strides, params.decay_rate, params.dt_bias, params.skip)
        out = self.runtime.empty((len(qkv), self.spec.widths[2]), qkv.dtype)
        tiles = self._token_tiles
        if meta.prompts is not None and meta.chunks is not None:
            out.zero_()  # no kernel writes this step's padding
            self._run_prompts(out, state, self._aligned(inputs), meta.prompts, meta.chunks)
        self.launch(
            kernels.advance_tokens,
            (len(meta.decodes), self._value_tiles(tiles)),
            *(out, state, inputs, meta.decodes),
            tiles=tiles,
            SPEC=self.spec,
            COLUMNS=tiles.columns,
            PADDED_KEY=self._padded_key,
        )
        return out, state

    def _aligned(self, inputs: ScanInputs) -> ScanInputs:
        """Returns inputs whose rows start on multiples of 16, as those of real models do already.

        On other rows of 128 keys, the scan gave wrong values on an H200 with Triton 3.6.
        """
        qkv, (rows, width) = inputs.qkv, inputs.qkv.shape
        if qkv.stride(0) % 16 == qkv.storage_offset() % 16 == 0:
            return inputs
        padded = self.runtime.empty((rows, width + -width % 16), qkv.dtype)
        return inputs._replace(qkv=padded[:, :width].copy_(qkv), qkv_stride=padded.stride(0))

    def _value_tiles(self, tiles: Tiles) -> int:
        return self.spec.num_value_heads * -(-self.spec.value_size // tiles.columns)

    def _run_prompts(
        self, out: Tensor, state: Tensor, inputs: ScanInputs, prompts: Tensor, chunks: Tensor
    ) -> None:
        empty = self.runtime.empty
        tiles = self._chunk_tiles
        shape = len(out), self.spec.num_value_heads
        is_narrow = out.dtype == torch.bfloat16 and self.spec.rule == "mamba2"
        operands = torch.bfloat16 if is_narrow else torch.float32
        terms = ChunkTerms(
            empty((*shape, tiles.rows), operands),
            None if inputs.b is None else empty((*shape, tiles.rows), operands),
            *(empty(shape, torch.float32) for _ in range(4)),
        )
        constants = {"SPEC": self.spec, "ROWS": tiles.rows, "PADDED_KEY": self._padded_key}
        precision = _FLOAT32_PRODUCTS[self.precision.activations]
        constants["PRECISION"] = "ieee" if self.is_cautious else precision
        # The lists have room for every sequence to be a prompt, and an idle program is not free.
        self.launch(
            kernels.prepare_chunks,
            (min(len(chunks), len(out) // tiles.rows + _TYPICAL_PREFILLS), shape[1]),
            *(terms, inputs, chunks, len(chunks)),
            tiles=Tiles(warps=tiles.warps),
            LEVELS=tiles.rows.bit_length() - 1,
            **constants,
        )
        self.launch(
            kernels.scan_chunks,
            (min(len(prompts), _TYPICAL_PREFILLS), self._value_tiles(tiles)),
            *(out, state, terms, inputs, prompts, len(prompts)),
            tiles=tiles,
            COLUMNS=tiles.columns,
            **constants,
        )
