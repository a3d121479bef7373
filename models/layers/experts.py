"""The experts of an MoE layer, and the ways in which checkpoints store them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Generic

import numpy as np

from ferrule.core.config import Activation
from ferrule.core.contract.device import A
from ferrule.core.contract.experts import ClampedSwiglu, RoutedExpertsSpec
from ferrule.core.contract.ops import LinearWeights
from ferrule.core.weight_format import Formats
from ferrule.models.layers.base import Builder, check_positive
from ferrule.models.loader.reader import WeightReader
from ferrule.models.loader.shard import Shard


@dataclass(kw_only=True)
class Experts(Generic[A]):
    """The sizes and the tensors of a layer's expert MLPs.

    A tensor-parallel rank holds a shard of every expert, so its load does not depend on routing.
    """

    hidden_size: int
    intermediate_size: int
    activation: Activation
    bias: bool = False
    clamp: ClampedSwiglu | None = None
    names: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")
    """An expert's modules, under `experts.INDEX`. With no gate, `up` gates itself."""
    prefixes: tuple[str, ...] = ("",)
    """What checkpoints may put before `experts.INDEX`."""
    stacked_names: tuple[str, str] = ("experts.gate_up_proj", "experts.down_proj")
    """The tensors that may hold those of all experts instead: gate above up, and down."""

    def __post_init__(self) -> None:
        check_positive(intermediate_size=self.intermediate_size)

    @property
    def weights_per_expert(self) -> int:
        return len(self.names) * self.hidden_size * self.intermediate_size

    def shard(
        self, builder: Builder[Any], num_experts: int, top_k: int
    ) -> tuple[RoutedExpertsSpec, Formats]:
        """Picks this rank's features, and returns the op's spec and the matrices' formats."""
        builder = builder.under(*self.prefixes)
        stacks = *[self.stacked_names[0]] * (len(self.names) - 1), self.stacked_names[1]
        *firsts, downs = (
            [stacked, *(f"experts.{index}.{name}.weight" for index in range(num_experts))]
            for stacked, name in zip(stacks, self.names, strict=True)
        )
        self._inner = Shard.of_inputs(
            builder.ops, self.intermediate_size, builder.format_of(*downs)
        )
        down = builder.format_of(*downs, inputs=self._inner)
        spec = RoutedExpertsSpec(
            hidden_size=self.hidden_size,
            intermediate_size=self._inner.size,
            activation=self.activation,
            num_experts=num_experts,
            top_k=top_k,
            gated=len(firsts) > 1,
            bias=self.bias,
            clamp=self.clamp,
        )
        return spec, (*(builder.format_of(*names) for names in firsts), down)

    def read(self, reader: WeightReader, count: int, formats: Formats) -> Iterator[LinearWeights]:
        """Yields each expert's weights, so that the host need hold only one at a time."""
        formats = formats or (None,) * len(self.names)
        reader = reader.find(self.prefixes, f"experts.0.{self.names[0]}.weight")
        is_stacked = self.stacked_names[0] in reader
        for index in range(count):
            if is_stacked:
                yield self._read_stacked(reader, Shard(index, index + 1, count), formats)
            else:
                yield self._read_own(reader.under(f"experts.{index}."), formats)

    def _read_own(self, reader: WeightReader, formats: Formats) -> LinearWeights:
        hidden, inner, names = Shard.whole(self.hidden_size), self._inner, self.names
        firsts = [inner] * (len(names) - 1)
        up = reader.read_linear(names[:-1], firsts, hidden, self.bias, formats[:-1])
        down = reader.read_linear(names[-1:], [hidden], inner, self.bias, formats[-1:])
        return LinearWeights(up.weights + down.weights, up.biases + down.biases)

    def _read_stacked(self, reader: WeightReader, expert: Shard, formats: Formats) -> LinearWeights:
        hidden = Shard.whole(self.hidden_size)
        inner = self._inner
        first, last = self.stacked_names
        parts = zip(formats, Shard.stacked([inner] * (len(formats) - 1)), strict=False)
        matrices = [reader.read_as(format, first, expert, rows, hidden) for format, rows in parts]
        return LinearWeights(
            [*matrices, reader.read_as(formats[-1], last, expert, hidden, inner)], []
        )


class InterleavedExperts(Experts[A]):
    """Experts with biases, stacked as gpt-oss has them: transposed, with gate and up in turns."""

    def _read_stacked(self, reader: WeightReader, expert: Shard, formats: Formats) -> LinearWeights:
        hidden = Shard.whole(self.hidden_size)
        inner = self._inner
        first, last = self.stacked_names
        both = Shard(*(2 * each for each in inner))
        gate_up = reader.read_transposed(formats[0], first, expert, both, hidden)
        down = reader.read_transposed(formats[-1], last, expert, hidden, inner)
        (biases,) = reader.read(f"{first}_bias", expert, both)
        (down_bias,) = reader.read(f"{last}_bias", expert, hidden)
        if inner.start:  # the ranks' products are summed
            down_bias = np.zeros_like(down_bias)
        gates, ups = np.arange(both.size).reshape(-1, 2).T
        return LinearWeights(
            [gate_up[gates], gate_up[ups], down], [biases[gates], biases[ups], down_bias]
        )
