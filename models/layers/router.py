"""The router of an MoE layer, which chooses each token's experts."""

from dataclasses import dataclass

import numpy as np

from ferrule.core.contract import experts
from ferrule.core.contract.device import A
from ferrule.core.contract.experts import RouterParams, RouterSpec, Routing
from ferrule.core.contract.ops import Linear, LinearSpec
from ferrule.core.errors import ModelError
from ferrule.core.tree import Tree, map_leaves
from ferrule.models.layers.base import Builder, Layer
from ferrule.models.loader.reader import WeightReader
from ferrule.models.loader.shard import Shard


@dataclass(kw_only=True)
class Router(Layer[A]):
    """Scores the experts with a linear layer, and takes the best. Every rank has all of it.

    The fields that it shares with `RouterSpec` mean the same.
    """

    hidden_size: int
    num_experts: int
    top_k: int
    renormalize: bool
    sigmoid: bool = False
    """Whether each score is the sigmoid of its logit, and not the softmax of them all."""
    eps: float = 1e-20
    num_groups: int = 1
    top_groups: int = 1
    scale: float = 1.0
    """The factor on every expert's weight."""
    name: str = "gate"
    bias: bool = False
    choice_bias_name: str | None = None
    scales_name: str | None = None
    """The tensor with a further factor for each expert, if there is one."""

    def __post_init__(self) -> None:
        count, groups, top_groups = self.num_experts, self.num_groups, self.top_groups
        if not 0 < top_groups <= groups or (groups > 1 and (count % groups or count < 2 * groups)):
            raise ModelError(f"topk_group is {top_groups}, of {groups} groups of {count} experts")
        if not 0 < self.top_k <= (choices := count // groups * top_groups):
            raise ModelError(f"num_experts_per_tok is {self.top_k}, of {choices} experts")
        self.spec = RouterSpec(
            num_experts=count,
            top_k=self.top_k,
            scoring="sigmoid" if self.sigmoid else "softmax",
            renormalize=self.renormalize,
            eps=self.eps,
            num_groups=groups,
            top_groups=top_groups,
            choice_bias=self.choice_bias_name is not None,
            scaled=self.scale != 1 or self.scales_name is not None,
        )

    def build(self, builder: Builder[A], *, is_fused: bool = False) -> None:
        """With `is_fused`, the experts' op takes the logits and chooses for itself."""
        # A choice bias is finer than the steps of 16-bit logits.
        widths, in_float32 = (self.num_experts,), self.spec.choice_bias
        spec = LinearSpec(self.hidden_size, widths, self.bias, sensitive=True, logits=in_float32)
        self._device = builder.ops.device
        self._linear: Linear[A] = builder.ops.get(Linear, spec)
        if not is_fused:
            self._choose: experts.Router[A] = builder.ops.get(experts.Router, self.spec)

    def load(self, reader: WeightReader) -> Tree:
        every, hidden = Shard.whole(self.num_experts), Shard.whole(self.hidden_size)
        linear = self._linear.pack(*reader.read_linear([self.name], [every], hidden, self.bias))
        choice_bias = scales = None
        if self.choice_bias_name:
            choice_bias = reader.read_vector(self.choice_bias_name, every)
        if self.spec.scaled:
            scales = np.full(self.num_experts, self.scale, np.float32)
            scales *= reader.read_vector(self.scales_name, every) if self.scales_name else 1
        vectors = RouterParams(choice_bias, scales)
        return linear, map_leaves(lambda vector: self._device.store(vector, "float32"), vectors)

    def logits(self, params: Tree, x: A) -> A:
        return self._linear(params[0], x)[0]

    def __call__(self, params: Tree, x: A) -> Routing[A]:
        return self._choose(params[1], self.logits(params, x))
