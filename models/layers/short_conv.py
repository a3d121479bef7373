"""The short causal convolution, and LFM2's mixer, which is little else."""

from dataclasses import dataclass

import numpy as np

from ferrule.core.config import Activation
from ferrule.core.contract.device import A
from ferrule.core.contract.optional import Multiply
from ferrule.core.contract.recurrent import ShortConv, ShortConvParams, ShortConvSpec
from ferrule.core.errors import ModelError
from ferrule.core.tree import Tree
from ferrule.models.layers.base import Builder, ForwardContext, Layer, Mixer
from ferrule.models.loader.reader import WeightReader
from ferrule.models.loader.shard import Rows, Shard, head_parallel_sizes


def check_kernel_size(size: int) -> None:
    if size < 2:
        raise ModelError(
            f"config.json gives a convolution over {size} tokens, and it takes 2 or more"
        )


@dataclass
class CausalConv(Layer[A]):
    """A convolution of each channel over the last few tokens, which it keeps as a state."""

    channels: Rows
    """This rank's channels of the module, in the order of the input's columns."""
    kernel_size: int
    bias: bool
    activation: Activation = "identity"

    def build(self, builder: Builder[A]) -> None:
        count = len(self.channels.indices)
        spec = ShortConvSpec(
            channels=count, kernel_size=self.kernel_size, activation=self.activation
        )
        self._device = builder.ops.device
        self._op: ShortConv[A] = builder.ops.get(ShortConv, spec)
        self._cache = builder.add_cache(self._op)

    def load(self, reader: WeightReader) -> ShortConvParams[A]:
        (module, total, indices), store = self.channels, self._device.store
        weight = reader.read(f"{module}.weight", *map(Shard.whole, (total, 1, self.kernel_size)))
        bias = reader.read(f"{module}.bias", Shard.whole(total)) if self.bias else np.zeros(total)
        return ShortConvParams(
            store(weight[indices, 0].T.copy(), "float32"), store(bias[indices], "float32")
        )

    def __call__(self, params: ShortConvParams[A], x: A, context: ForwardContext[A]) -> A:
        states, cache = context.kv, self._cache
        x, states[cache] = self._op(params, x, states[cache], context.metas[cache])
        return x


@dataclass(kw_only=True)
class GatedShortConv(Mixer[A]):
    """Computes `out(c * conv(b * x))`, where one projection gives `b`, `c` and `x`."""

    hidden_size: int
    kernel_size: int
    bias: bool

    def __post_init__(self) -> None:
        check_kernel_size(self.kernel_size)

    @property
    def active_weights(self) -> int:
        return 4 * self.hidden_size**2

    @property
    def tensor_parallel_sizes(self) -> set[int]:
        return head_parallel_sizes(self.hidden_size, 1)

    def build(self, builder: Builder[A]) -> None:
        hidden, own = Shard.whole(self.hidden_size), Shard.for_rank(builder.ops, self.hidden_size)
        thirds = [Rows.of("conv.in_proj", third) for third in Shard.stacked([own] * 3)]
        self._in = builder.linear(thirds, hidden, self.bias)
        self._conv = CausalConv[A](Rows.of("conv.conv", own), self.kernel_size, self.bias)
        self._conv.build(builder)
        self._out = builder.linear([Rows.of("conv.out_proj", hidden)], own, self.bias)
        self._multiply: Multiply[A] = builder.ops.get(Multiply)
        self._all_reduce = builder.all_reduce()

    def load(self, reader: WeightReader) -> Tree:
        return self._in.load(reader), self._conv.load(reader), self._out.load(reader)

    def __call__(self, params: Tree, x: A, context: ForwardContext[A]) -> A:
        first, conv, out = params
        b, c, x = self._in(first, x)
        x = self._multiply(c, self._conv(conv, self._multiply(b, x), context))
        return self._all_reduce(*self._out(out, x))
