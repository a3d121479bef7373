"""The ops of a mixture-of-experts (MoE) layer: a router, the experts, and the two as one op."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, Literal, NamedTuple

from ferrule.core.contract.device import A
from ferrule.core.contract.fused import COMPOSED_PRIORITY
from ferrule.core.contract.ops import Activation, LinearWeights, Op, Ops
from ferrule.core.contract.quantized import Matrix
from ferrule.core.tree import Tree
from ferrule.core.weight_format import Formats


@dataclass(frozen=True, slots=True, kw_only=True)
class RouterSpec:
    """The rule by which a router turns logits into a choice of experts and their weights."""

    num_experts: int
    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    renormalize: bool = False
    """Whether the chosen scores are divided by their sum plus `eps`."""
    eps: float = 1e-20
    num_groups: int = 1
    """The number of equal runs of experts. Each has at least two."""
    top_groups: int = 1
    """How many groups a row may choose from: those whose two best biased scores sum highest."""
    choice_bias: bool = False
    """Whether `RouterParams` has a bias, which sways the choice and not the weights."""
    scaled: bool = False
    """Whether `RouterParams` has scales."""


class RouterParams(NamedTuple, Generic[A]):
    """A router's float32 vectors, `[num_experts]`. Each is None unless the spec asks for it."""

    choice_bias: A | None = None
    scales: A | None = None
    """The factor on each expert's weight, after any renormalisation."""


class Routing(NamedTuple, Generic[A]):
    """Each row's experts, in any order, as dense `[rows, top_k]` arrays."""

    expert_ids: A
    """int32. A row's ids are valid and distinct, even if its logits are not finite."""
    weights: A
    """float32."""


class Router(Op[RouterSpec, A]):
    """Chooses each row's `top_k` experts by score plus bias, computing in float32.

    With no bias and one group it compares the logits, since scores may round to a tie. In a tie
    the lower index is chosen, among groups as among experts.
    """

    kind = "router"

    @abstractmethod
    def __call__(self, params: RouterParams[A], logits: A) -> Routing[A]:
        """`logits` is `[rows, num_experts]`, in the activations' type or in float32."""


@dataclass(frozen=True, slots=True)
class ClampedSwiglu:
    """gpt-oss's activation: `g * sigmoid(alpha * g) * (u + 1)`.

    `g` is the gate, cut off above `limit`, and `u` is the up projection, clamped to `±limit`.
    """

    limit: float
    alpha: float


@dataclass(frozen=True, slots=True, kw_only=True)
class RoutedExpertsSpec:
    """The sizes of a layer's experts, and the kind of MLP that each is."""

    hidden_size: int
    intermediate_size: int
    activation: Activation
    num_experts: int
    top_k: int
    gated: bool = True
    """Whether an expert has a gate. If not, `up` gates itself: with "relu", that is ReLU²."""
    bias: bool = False
    clamp: ClampedSwiglu | None = None
    """What replaces `activation(gate) * up`, in a gated expert."""
    formats: Formats = ()
    """The formats of every expert's matrices, if they are quantised. They may differ."""


class RoutedExperts(Op[RoutedExpertsSpec, A]):
    """Sums the MLPs of each row's experts, weighted as a `Router` says."""

    kind = "routed_experts"

    @abstractmethod
    def pack(self, experts: Iterable[LinearWeights]) -> Tree:
        """Packs each expert's gate (if any), up and down, which are read as they are iterated."""

    @abstractmethod
    def __call__(self, params: Tree, x: A, routing: Routing[A]) -> A:
        """Returns `[rows, hidden_size]`."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ExpertsSpec:
    """The sizes and the routing rule of an `Experts`."""

    hidden_size: int
    intermediate_size: int
    activation: Activation
    num_experts: int
    top_k: int
    renormalize: bool
    """Whether the chosen experts' probabilities are scaled to sum to 1."""
    formats: Formats = ()
    """The formats of every expert's gate, up and down, if they are quantised. They may differ."""


class Experts(Op[ExpertsSpec, A]):
    """A plain softmax `Router` fused with gated `RoutedExperts` that have no bias or clamp."""

    kind = "experts"

    @abstractmethod
    def pack(self, experts: Iterable[Sequence[Matrix]]) -> Tree:
        """Packs each expert's gate, up and down matrices, which are read as they are iterated."""

    @abstractmethod
    def __call__(self, params: Tree, x: A, router_logits: A) -> A:
        """Returns `[rows, hidden_size]`, given `router_logits` of `[rows, num_experts]`."""


def parts_of(spec: ExpertsSpec) -> tuple[RouterSpec, RoutedExpertsSpec]:
    """Returns the specs of the two ops that an `Experts` fuses."""
    router = RouterSpec(
        num_experts=spec.num_experts, top_k=spec.top_k, renormalize=spec.renormalize
    )
    return router, RoutedExpertsSpec(
        hidden_size=spec.hidden_size,
        intermediate_size=spec.intermediate_size,
        activation=spec.activation,
        num_experts=spec.num_experts,
        top_k=spec.top_k,
        formats=spec.formats,
    )


class ComposedExperts(Experts[A]):
    """The default `Experts`, made of a `Router` and `RoutedExperts`."""

    name = "composed"
    priority = COMPOSED_PRIORITY
    composite = True

    def __init__(self, spec: ExpertsSpec, ops: Ops[A]) -> None:
        super().__init__(spec, ops)
        router, experts = parts_of(spec)
        self._router: Router[A] = ops.get(Router, router)
        self._experts: RoutedExperts[A] = ops.get(RoutedExperts, experts)

    @classmethod
    def why_unsupported(cls, spec: ExpertsSpec, ops: Ops[A]) -> str | None:
        if spec.formats and not ops.find(RoutedExperts, parts_of(spec)[1]):
            return "no routed_experts op takes its formats"
        return None

    def pack(self, experts: Iterable[Sequence[Matrix]]) -> Tree:
        return self._experts.pack(LinearWeights(list(matrices), []) for matrices in experts)

    def __call__(self, params: Tree, x: A, router_logits: A) -> A:
        return self._experts(params, x, self._router(RouterParams(), router_logits))
