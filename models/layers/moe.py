"""The mixture-of-experts (MoE) layer: a router, its experts, and any shared expert."""

from dataclasses import dataclass

from ferrule.core.contract import experts as contract
from ferrule.core.contract.device import A
from ferrule.core.contract.ops import Add
from ferrule.core.contract.optional import Activate, ActivateSpec, Multiply
from ferrule.core.tree import Tree
from ferrule.models.layers.base import Builder, FeedForward
from ferrule.models.layers.experts import Experts
from ferrule.models.layers.mlp import MLP
from ferrule.models.layers.router import Router
from ferrule.models.loader.reader import WeightReader
from ferrule.models.loader.shard import Rows, Shard


@dataclass(kw_only=True)
class MoE(FeedForward[A]):
    """Sends each token to the experts that the router picks, and sums their outputs by weight."""

    router: Router[A]
    experts: Experts[A]
    prefixes: tuple[str, ...] = ("mlp.",)
    """The prefixes under which checkpoints store the router and the experts."""

    @property
    def active_weights(self) -> int:
        router = self.router
        return (
            router.top_k * self.experts.weights_per_expert + router.num_experts * router.hidden_size
        )

    def build(self, builder: Builder[A]) -> None:
        router, builder = self.router, builder.under(*self.prefixes)
        spec, formats = self.experts.shard(builder, router.num_experts, router.top_k)
        fused = contract.ExpertsSpec(
            hidden_size=spec.hidden_size,
            intermediate_size=spec.intermediate_size,
            activation=spec.activation,
            num_experts=spec.num_experts,
            top_k=spec.top_k,
            renormalize=router.renormalize,
        )
        self._fused: contract.Experts[A] | None = None
        if contract.parts_of(fused) == (router.spec, spec):
            self._fused = builder.matrix_op(contract.Experts, fused, formats)
        else:
            self._op: contract.RoutedExperts[A] = builder.matrix_op(
                contract.RoutedExperts, spec, formats
            )
        router.build(builder, is_fused=self._fused is not None)
        self._all_reduce = builder.all_reduce()

    def load(self, reader: WeightReader) -> Tree:
        reader = reader.find(self.prefixes, f"{self.router.name}.weight")
        router, formats = self.router.load(reader), (self._fused or self._op).spec.formats
        experts = self.experts.read(reader, self.router.num_experts, formats)
        if self._fused:
            return router, self._fused.pack(expert.weights for expert in experts)
        return router, self._op.pack(experts)

    def __call__(self, params: Tree, x: A, routed_by: A | None = None) -> A:
        """`routed_by` is the router's input, if that is not `x`."""
        return self._all_reduce(self.partial(params, x, x if routed_by is None else routed_by))

    def partial(self, params: Tree, x: A, routed_by: A) -> A:
        """Returns this rank's term of the output."""
        router, experts = params
        if self._fused:
            return self._fused(experts, x, self.router.logits(router, routed_by))
        return self._op(experts, x, self.router(router, routed_by))


@dataclass(kw_only=True)
class SharedExpertMoE(MoE[A]):
    """An MoE with one more expert, which every token goes through."""

    shared: MLP[A]
    """Its names are relative to the block, not to `prefixes`."""
    shared_gate_name: str | None = None
    """The module whose one output, through a sigmoid, weights the shared expert."""

    @property
    def active_weights(self) -> int:
        return super().active_weights + self.shared.active_weights

    def build(self, builder: Builder[A]) -> None:
        super().build(builder)
        self.shared.build(builder)
        self._add: Add[A] = builder.ops.get(Add)
        self._gate = None
        if self.shared_gate_name:
            row, hidden = Rows.of(self.shared_gate_name, Shard.whole(1)), self.shared.hidden_size
            self._gate = builder.linear([row], Shard.whole(hidden), sensitive=True)
            self._sigmoid: Activate[A] = builder.ops.get(Activate, ActivateSpec("sigmoid"))
            self._multiply: Multiply[A] = builder.ops.get(Multiply)

    def load(self, reader: WeightReader) -> Tree:
        gate = self._gate.load(reader) if self._gate else None
        return super().load(reader), self.shared.load(reader), gate

    def partial(self, params: Tree, x: A, routed_by: A) -> A:
        routed, shared, gate = params
        y = self.shared.partial(shared, x)
        if self._gate:
            y = self._multiply(y, self._sigmoid(*self._gate(gate, x)))
        return self._add(super().partial(routed, x, routed_by), y)


@dataclass(kw_only=True)
class LatentMoE(FeedForward[A]):
    """An MoE whose experts work in a narrower space, beside a shared expert that does not."""

    moe: MoE[A]
    shared: MLP[A]
    down_name: str
    up_name: str
    """The modules that project into that space and out of it. Every rank has both."""

    @property
    def active_weights(self) -> int:
        projections = 2 * self.shared.hidden_size * self.moe.experts.hidden_size
        return self.moe.active_weights + self.shared.active_weights + projections

    def build(self, builder: Builder[A]) -> None:
        hidden, latent = map(Shard.whole, (self.shared.hidden_size, self.moe.experts.hidden_size))
        self._down = builder.linear([Rows.of(self.down_name, latent)], hidden, self.shared.bias)
        self._up = builder.linear([Rows.of(self.up_name, hidden)], latent, self.shared.bias)
        self.moe.build(builder)
        self.shared.build(builder)
        self._add: Add[A] = builder.ops.get(Add)

    def load(self, reader: WeightReader) -> Tree:
        return tuple(part.load(reader) for part in (self._down, self.moe, self._up, self.shared))

    def __call__(self, params: Tree, x: A) -> A:
        down, moe, up, shared = params
        (routed,) = self._up(up, self.moe(moe, self._down(down, x)[0], routed_by=x))
        return self._add(routed, self.shared(shared, x))
