"""The ops that work row by row."""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from ferrule.backends.cuda.kernels import rows as kernels
from ferrule.backends.cuda.op import TritonOp
from ferrule.backends.cuda.tiles import Tiles
from ferrule.backends.sdk import (
    Activation,
    AddRMSNorm,
    FillTokens,
    GatedActivation,
    NormSpec,
    Ops,
    RMSNorm,
)

_VALUES_PER_PROGRAM = 1024
_NORMS = Tiles(warps=4), Tiles(warps=8), Tiles(warps=16)
_GATES = Tiles(columns=1024), Tiles(columns=2048), Tiles(columns=4096, warps=8)


class _Norm(TritonOp[NormSpec]):
    def __init__(self, spec: NormSpec, ops: Ops[Tensor]) -> None:
        super().__init__(spec, ops)
        self._width: int = next_power_of_2(spec.size)
        candidates = sorted(_NORMS, key=lambda tiles: abs(512 * tiles.warps - self._width))
        self._tiles = self.choose_tiles(self.kind, str(spec.size), candidates)

    def _normalise(
        self, weight: Tensor, x: Tensor, residual: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        size, empty = self.spec.size, self.runtime.empty
        out = empty(x.shape, x.dtype)
        total, added = (out, x) if residual is None else (empty(x.shape, x.dtype), residual)
        runs, runs_per_program = x.numel() // size, max(1, _VALUES_PER_PROGRAM // self._width)
        self.launch(
            kernels.rms_norm,
            (cdiv(runs, runs_per_program),),
            *(out, total, x, added, weight, runs),
            *(x.stride(0), added.stride(0), float(self.spec.eps)),
            tiles=self._tiles,
            SIZE=size,
            RUNS_PER_ROW=x.shape[1] // size,
            ADD=residual is not None,
            RUNS=runs_per_program,
            WIDTH=self._width,
        )
        return out, total


class TritonRMSNorm(_Norm, RMSNorm[Tensor]):
    def __call__(self, weight: Tensor, x: Tensor) -> Tensor:
        return self._normalise(weight, x, None)[0]


class TritonAddRMSNorm(_Norm, AddRMSNorm[Tensor]):
    def __call__(self, weight: Tensor, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        return self._normalise(weight, x, residual)


class TritonGatedActivation(TritonOp[Activation], GatedActivation[Tensor]):
    def __init__(self, spec: Activation, ops: Ops[Tensor]) -> None:
        super().__init__(spec, ops)
        self._tiles = self.choose_tiles("gate_times", spec, _GATES)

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


class TritonFillTokens(TritonOp[None], FillTokens[Tensor]):
    def __call__(self, token_ids: Tensor, last_tokens: Tensor) -> Tensor:
        count, out = len(token_ids), self.runtime.empty(token_ids.shape, torch.int32)
        grid, arguments = (cdiv(count, 256),), (out, token_ids, last_tokens, count)
        self.launch(kernels.fill_tokens, grid, *arguments, WIDTH=256)
        return out
