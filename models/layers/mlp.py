"""Dense MLPs, sharded across tensor-parallel ranks along their intermediate size."""

from dataclasses import dataclass
from typing import ClassVar

from ferrule.core.config import Activation
from ferrule.core.contract import fused
from ferrule.core.contract.device import A
from ferrule.core.contract.ops import GatedActivation, LinearWeights
from ferrule.core.errors import ModelError
from ferrule.core.tree import Tree
from ferrule.core.weight_format import Formats
from ferrule.models.layers.base import Builder, FeedForward, check_positive
from ferrule.models.loader.reader import WeightReader
from ferrule.models.loader.shard import Rows, Shard

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}


def get_activation(name: str) -> Activation:
    """Translates an activation's name in config.json to the name that the ops use."""
    if name not in _ACTIVATIONS:
        raise ModelError(f"the activation {name!r} is not supported")
    return _ACTIVATIONS[name]


@dataclass(kw_only=True)
class MLP(FeedForward[A]):
    """Computes `down(activation(up(x)))`."""

    hidden_size: int
    intermediate_size: int
    activation: Activation
    bias: bool = False
    up_names: tuple[str, ...] = ("mlp.up_proj",)
    down_name: str = "mlp.down_proj"

    gated: ClassVar[bool] = False

    def __post_init__(self) -> None:
        check_positive(intermediate_size=self.intermediate_size)

    @property
    def active_weights(self) -> int:
        return (2 + self.gated) * self.hidden_size * self.intermediate_size

    def shard(self, builder: Builder[A]) -> tuple[int, int, Activation, bool]:
        """Picks this rank's features, and returns the fields of the op's spec."""
        down = builder.format_of(f"{self.down_name}.weight")
        self._inner = Shard.of_inputs(builder.ops, self.intermediate_size, down)
        return self.hidden_size, self._inner.size, self.activation, self.bias

    def build(self, builder: Builder[A]) -> None:
        spec = self.shard(builder)
        ups = tuple(builder.format_of(f"{name}.weight") for name in self.up_names)
        down = builder.format_of(f"{self.down_name}.weight", inputs=self._inner)
        formats = *ups * ((1 + self.gated) // len(ups)), down
        self._mlp: fused.GatedMLP[A] | fused.MLP[A]
        if self.gated:
            self._mlp = builder.matrix_op(fused.GatedMLP, fused.GatedMLPSpec(*spec), formats)
        else:
            self._mlp = builder.matrix_op(fused.MLP, fused.MLPSpec(*spec), formats)
        self._all_reduce = builder.all_reduce()

    def read(self, reader: WeightReader, formats: Formats = ()) -> LinearWeights:
        hidden, inner = Shard.whole(self.hidden_size), self._inner
        outputs = [inner] * (1 + self.gated)
        up = reader.read_linear(self.up_names, outputs, hidden, self.bias, formats[:-1])
        down = reader.read_linear([self.down_name], [hidden], inner, self.bias, formats[-1:])
        return LinearWeights(up.weights + down.weights, up.biases + down.biases)

    def load(self, reader: WeightReader) -> Tree:
        return self._mlp.pack(*self.read(reader, self._mlp.spec.formats))

    def __call__(self, params: Tree, x: A) -> A:
        return self._all_reduce(self.partial(params, x))

    def partial(self, params: Tree, x: A) -> A:
        """Returns this rank's term of the output."""
        return self._mlp(params, x)


@dataclass(kw_only=True)
class GatedMLP(MLP[A]):
    """Computes `down(activation(gate(x)) * up(x))`."""

    up_names: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    """The modules of the gate and up projections, or the one module that stores them stacked."""

    gated: ClassVar[bool] = True


class SelfGatedMLP(MLP[A]):
    """Computes `down(activation(up(x)) * up(x))`. With ReLU, that activation is ReLU²."""

    def build(self, builder: Builder[A]) -> None:
        self.shard(builder)
        hidden, (up_name,) = Shard.whole(self.hidden_size), self.up_names
        self._up = builder.linear([Rows.of(up_name, self._inner)], hidden, self.bias)
        self._down = builder.linear([Rows.of(self.down_name, hidden)], self._inner, self.bias)
        self._activate: GatedActivation[A] = builder.ops.get(GatedActivation, self.activation)
        self._all_reduce = builder.all_reduce()

    def load(self, reader: WeightReader) -> Tree:
        return self._up.load(reader), self._down.load(reader)

    def partial(self, params: Tree, x: A) -> A:
        (up,) = self._up(params[0], x)
        return self._down(params[1], self._activate(up, up))[0]
