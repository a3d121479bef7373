"""The ops that treat each row separately: norms, rope, gates and filling in tokens."""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from ferrule.backends.cuda.kernels import rowwise as kernels
from ferrule.backends.cuda.kernels.cache import rotate_heads
from ferrule.backends.cuda.tiles import Tiles
from ferrule.backends.cuda.triton_op import TritonOp
from ferrule.backends.sdk import (
    Activation,
    AddRMSNorm,
    FillTokens,
    GatedActivation,
    Multiply,
    NormSpec,
    Ops,
    RMSNorm,
    Rope,
)

_VALUES_PER_PROGRAM = 1024
_NORM_TILES = Tiles(warps=4), Tiles(warps=8), Tiles(warps=16)
_GATE_TILES = Tiles(columns=1024), Tiles(columns=2048), Tiles(columns=4096, warps=8)


class _RMSNormBase(TritonOp[NormSpec]):
    """Launches the RMS norm kernel, with or without the residual add."""

    def __init__(self, spec: NormSpec, ops: Ops[Tensor]) -> None:
        super().__init__(spec, ops)
        self._width: int = next_power_of_2(spec.size)
        candidates = sorted(_NORM_TILES, key=lambda tiles: abs(512 * tiles.warps - self._width))
        self._tiles = self.choose_tiles(self.kind, str(spec.size), candidates)

    def _normalise(
        self, weight: Tensor, x: Tensor, residual: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        size, empty = self.spec.size, self.runtime.empty
        out = empty(x.shape, x.dtype)
        total, added = (out, x) if residual is None else (empty(x.shape, x.dtype), residual)
        groups, groups_per_program = x.numel() // size, max(1, _VALUES_PER_PROGRAM // self._width)
        self.launch(
            kernels.rms_norm,
            (cdiv(groups, groups_per_program),),
            *(out, total, x, added, weight, groups),
            *(x.stride(0), added.stride(0), float(self.spec.eps)),
            tiles=self._tiles,
            SIZE=size,
            GROUPS_PER_ROW=x.shape[1] // size,
            ADD=residual is not None,
            GROUPS=groups_per_program,
            WIDTH=self._width,
        )
        return out, total


class TritonRMSNorm(_RMSNormBase, RMSNorm[Tensor]):
    """RMS norm in one launch."""

    def __call__(self, weight: Tensor, x: Tensor) -> Tensor:
        return self._normalise(weight, x, None)[0]


class TritonAddRMSNorm(_RMSNormBase, AddRMSNorm[Tensor]):
    """The residual add and RMS norm in one launch."""

    def __call__(self, weight: Tensor, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        return self._normalise(weight, x, residual)


class TritonGatedActivation(TritonOp[Activation], GatedActivation[Tensor]):
    """`activation(gate) * up` in one launch."""

    def __init__(self, spec: Activation, ops: Ops[Tensor]) -> None:
        super().__init__(spec, ops)
        self._tiles = self.choose_tiles("gate_times", spec, _GATE_TILES)

    @classmethod
    def why_unsupported(cls, spec: Activation, ops: Ops[Tensor]) -> str | None:
        return None if spec in kernels.ACTIVATIONS else f"it has no {spec}"

    def __call__(self, gate: Tensor, up: Tensor) -> Tensor:
        (rows, columns), out = gate.shape, self.runtime.empty(gate.shape, gate.dtype)
        width = min(next_power_of_2(columns), self._tiles.columns)
        rows_per_program = self._tiles.columns // width
        self.launch(
            kernels.gate_times,
            (cdiv(rows, rows_per_program), cdiv(columns, width)),
            *(out, gate, up, rows, columns, gate.stride(0), up.stride(0)),
            tiles=self._tiles,
            FUNCTION=self.spec,
            ROWS=rows_per_program,
            WIDTH=width,
        )
        return out


class TritonRope(TritonOp[int], Rope[Tensor]):
    """Rope in one launch, for the layers whose attention op does not apply it."""

    def __call__(self, table: Tensor, positions: Tensor, x: Tensor) -> Tensor:
        out, heads = self.runtime.empty(x.shape, x.dtype), x.shape[1] // self.spec
        padded_half = next_power_of_2(self.spec // 2)
        rows = max(1, _VALUES_PER_PROGRAM // padded_half)
        self.launch(
            rotate_heads,
            (cdiv(len(x) * heads, rows),),
            *(out, x, x.stride(0), table, positions, len(x)),
            HEADS=heads,
            HEAD_SIZE=self.spec,
            ROWS=rows,
            PADDED_HALF=padded_half,
        )
        return out


class TorchMultiply(Multiply[Tensor]):
    """`Multiply` as one of torch's kernels, which widens and rounds in registers."""

    name = "torch"
    priority = -5

    def __call__(self, x: Tensor, y: Tensor) -> Tensor:
        return torch.mul(x, y, out=x.new_empty(x.shape))


class TritonFillTokens(TritonOp[None], FillTokens[Tensor]):
    """Replaces placeholder ids with the last sampled tokens, which never leave the device."""

    def __call__(self, token_ids: Tensor, last_tokens: Tensor) -> Tensor:
        count, out = len(token_ids), self.runtime.empty(token_ids.shape, torch.int32)
        grid, arguments = (cdiv(count, 256),), (out, token_ids, last_tokens, count)
        self.launch(kernels.fill_tokens, grid, *arguments, WIDTH=256)
        return out
