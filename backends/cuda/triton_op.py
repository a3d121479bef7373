"""The base class of the ops that have Triton kernels, and their cautious fallback variants."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, ClassVar, TypeVar

from torch import Tensor

from ferrule.backends.cuda.device import CudaDevice
from ferrule.backends.cuda.tiles import Tiles
from ferrule.backends.sdk import Op, Ops

SpecT = TypeVar("SpecT", bound=Hashable)

_UNTILED = Tiles()


class TritonOp(Op[SpecT, Tensor]):
    """An op with Triton kernels: looks up their tiles, and launches them."""

    name = "triton"
    is_cautious: ClassVar[bool] = False
    """Whether this is the fallback variant: small tiles, and no pipelining, split-KV or PDL."""
    device: CudaDevice

    def __init__(self, spec: SpecT, ops: Ops[Tensor]) -> None:
        super().__init__(spec, ops)
        self.runtime = self.device.runtime
        self.candidates: dict[str, Sequence[Tiles]] = {}
        """The tiles that `ferrule tune` tries, by their key in the tile table."""

    def choose_tiles(
        self, kernel: str, shape: str, candidates: Sequence[Tiles], cautious: Tiles | None = None
    ) -> Tiles:
        """Returns the tiles tuned for this kernel and shape, or else the first candidate."""
        if self.is_cautious:
            return cautious or replace(candidates[0], stages=1)
        key = f"{kernel}: {self.precision.activations}, {shape}"
        self.candidates[key] = list(dict.fromkeys(candidates))
        return self.device.tiles.get(key, candidates[0])

    def launch(
        self,
        kernel: Any,
        grid: tuple[int, ...],
        *arguments: Any,
        tiles: Tiles = _UNTILED,
        **constants: Any,
    ) -> None:
        use_pdl = self.device.dependent_launch and not self.is_cautious
        constants.update(USE_PDL=use_pdl, num_warps=tiles.warps, num_stages=tiles.stages)
        if use_pdl:
            constants["launch_pdl"] = True
        self.runtime.launch(kernel, grid, *arguments, **constants)


@cache
def cautious_variant(op: type) -> Any:
    """Returns the subclass of a `TritonOp` that is tried next if `op` fails the self-check."""
    members = {"name": "triton-cautious", "priority": -5, "is_cautious": True}
    return type(f"Cautious{op.__name__}", (op,), members | {"__module__": op.__module__})
