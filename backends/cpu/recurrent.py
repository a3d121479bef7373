"""The native recurrent ops: the short convolution and linear attention."""

from typing import Any

from torch import Tensor

from ferrule.backends.cpu.device import NativeOp, SpecT, matrix_args, optional_matrix_args
from ferrule.backends.cpu.library import ACTIVATIONS
from ferrule.backends.sdk import (
    LinearAttention,
    LinearAttentionParams,
    LinearAttentionSpec,
    Op,
    Ops,
    ShortConv,
    ShortConvParams,
    ShortConvSpec,
    StateMeta,
)

_WIDEST_VECTOR = 16
"""The most floats in a vector of any instruction set."""
_MAX_KERNEL_SIZE = 16


class _StatePool(NativeOp[SpecT]):
    """A pool of float32 states, `[blocks, state_size]`, which takes memory only once written."""

    @property
    def state_size(self) -> int:
        raise NotImplementedError

    def bytes_per_block(self) -> int:
        return 4 * self.state_size

    def allocate(self, num_blocks: int) -> Tensor:
        return self.device.kv_cache_zeros((num_blocks, self.state_size), "float32")


def _meta_args(states: Tensor, meta: StateMeta[Tensor]) -> tuple[Tensor | int, ...]:
    """Returns the kernel arguments for a C++ `StateMeta`."""
    blocks = meta.sources, meta.targets, meta.snapshots
    return *matrix_args(states), meta.query_starts, *blocks, meta.snapshot_lengths, len(blocks[0])


class NativeShortConv(_StatePool[ShortConvSpec], ShortConv[Tensor]):
    """A `ShortConv` in one kernel call."""

    @classmethod
    def why_unsupported(cls, spec: ShortConvSpec, ops: Ops[Tensor]) -> str | None:
        if spec.kernel_size > _MAX_KERNEL_SIZE:
            return f"kernel size {spec.kernel_size} is above {_MAX_KERNEL_SIZE}"
        return None

    @property
    def state_size(self) -> int:
        return (self.spec.kernel_size - 1) * self.spec.channels

    def __call__(
        self, params: ShortConvParams[Tensor], x: Tensor, state: Tensor, meta: StateMeta[Tensor]
    ) -> tuple[Tensor, Tensor]:
        out = self.device.empty(*x.shape)
        self.device.launch(
            "short_conv",
            *(*matrix_args(out), *matrix_args(x), *matrix_args(params.weight), params.bias),
            *(*_meta_args(state, meta), ACTIVATIONS.index(self.spec.activation)),
        )
        return out, state


class NativeLinearAttention(_StatePool[LinearAttentionSpec], LinearAttention[Tensor]):
    """Linear attention that runs a prompt token by token, so that chunking changes no bit."""

    @classmethod
    def why_unsupported(cls, spec: LinearAttentionSpec, ops: Ops[Tensor]) -> str | None:
        if spec.key_size % _WIDEST_VECTOR or spec.value_size % _WIDEST_VECTOR:
            sizes = f"key size {spec.key_size} or value size {spec.value_size}"
            return f"{sizes} is not a multiple of {_WIDEST_VECTOR}"
        return None

    @property
    def state_size(self) -> int:
        return self.spec.num_value_heads * self.spec.key_size * self.spec.value_size

    def __call__(
        self,
        params: LinearAttentionParams[Tensor],
        qkv: Tensor,
        a: Tensor,
        b: Tensor | None,
        state: Tensor,
        meta: StateMeta[Tensor],
    ) -> tuple[Tensor, Tensor]:
        out, spec = self.device.empty(qkv.shape[0], self.spec.widths[2]), self.spec
        self.device.launch(
            "linear_attention",
            *(word for each in (out, qkv, a, b) for word in optional_matrix_args(each)),
            *(params.decay_rate, params.dt_bias, params.skip, *_meta_args(state, meta)),
            *(spec.num_key_heads, spec.key_size, *map(float, spec.dt_limits)),
        )
        return out, state


OPS: list[type[Op[Any, Any]]] = [NativeShortConv, NativeLinearAttention]
