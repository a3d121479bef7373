"""The mixture-of-experts (MoE) layer."""

from dataclasses import dataclass

from ferrule.core.config import Activation
from ferrule.core.contract.device import A
from ferrule.core.contract.experts import Experts, ExpertsSpec
from ferrule.core.contract.ops import Linear, LinearSpec
from ferrule.core.contract.quantized import Matrix
from ferrule.core.errors import ModelError
from ferrule.core.tree import Tree
from ferrule.models.layers.base import Builder, FeedForward, check_positive
from ferrule.models.loader.reader import WeightReader
from ferrule.models.loader.shard import Shard

_STACKED_NAMES = "gate_up_proj", "gate_up_proj", "down_proj"
"""The tensors in which transformers 5 can save all the experts' gate, up and down matrices."""


@dataclass(kw_only=True)
class MoE(FeedForward[A]):
    """A softmax router that sends each token to `top_k` gated MLPs, and sums their outputs.

    A tensor-parallel rank holds a shard of every expert, so its load does not depend on routing.
    """

    hidden_size: int
    intermediate_size: int
    activation: Activation
    num_experts: int
    top_k: int
    renormalize: bool
    prefixes: tuple[str, ...] = ("mlp.",)
    """The prefixes under which checkpoints store `gate` and `experts`."""
    expert_names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")

    def __post_init__(self) -> None:
        check_positive(intermediate_size=self.intermediate_size)
        if not 0 < self.top_k <= self.num_experts:
            raise ModelError(f"num_experts_per_tok is {self.top_k}, of {self.num_experts} experts")

    @property
    def active_weights(self) -> int:
        return 3 * self.top_k * self.hidden_size * self.intermediate_size  # without the router

    def build(self, builder: Builder[A]) -> None:
        scoped = builder.under(*self.prefixes).under("experts.")
        gates, ups, downs = (
            [stacked, *(f"{index}.{name}.weight" for index in range(self.num_experts))]
            for stacked, name in zip(_STACKED_NAMES, self.expert_names, strict=True)
        )
        self._inner = Shard.of_inputs(builder.ops, self.intermediate_size, scoped.format_of(*downs))
        down = scoped.format_of(*downs, inputs=self._inner)
        formats = scoped.format_of(*gates), scoped.format_of(*ups), down
        router = LinearSpec(self.hidden_size, (self.num_experts,), sensitive=True)
        experts = ExpertsSpec(
            hidden_size=self.hidden_size,
            intermediate_size=self._inner.size,
            activation=self.activation,
            num_experts=self.num_experts,
            top_k=self.top_k,
            renormalize=self.renormalize,
        )
        self._router: Linear[A] = builder.ops.get(Linear, router)
        self._experts: Experts[A] = builder.matrix_op(Experts, experts, formats)
        self._all_reduce = builder.all_reduce()

    def load(self, reader: WeightReader) -> Tree:
        reader, indices = reader.find(self.prefixes, "gate.weight"), range(self.num_experts)
        shards = Shard.whole(self.num_experts), Shard.whole(self.hidden_size)
        router = self._router.pack([reader.read_matrix("gate.weight", *shards)], [])
        # A generator, so that the host need hold only one expert at a time.
        experts = (self._read_expert(reader.under("experts."), index) for index in indices)
        return router, self._experts.pack(experts)

    def __call__(self, params: Tree, x: A) -> A:
        router, experts = params
        return self._all_reduce(self._experts(experts, x, *self._router(router, x)))

    def _read_expert(self, reader: WeightReader, index: int) -> list[Matrix]:
        hidden, inner = Shard.whole(self.hidden_size), self._inner
        formats = self._experts.spec.formats or (None, None, None)
        names = [f"{index}.{name}.weight" for name in self.expert_names]
        shards: list[tuple[Shard, ...]] = [(inner, hidden), (inner, hidden), (hidden, inner)]
        if names[0] not in reader and _STACKED_NAMES[0] in reader:
            expert, names = Shard(index, index + 1, self.num_experts), list(_STACKED_NAMES)
            shards = [(expert, half, hidden) for half in Shard.stacked([inner, inner])]
            shards.append((expert, hidden, inner))
        matrices = zip(formats, names, shards, strict=True)
        return [reader.read_as(format, name, *axes) for format, name, axes in matrices]
