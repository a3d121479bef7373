"""The router and the experts of an MoE layer, over the array API."""

from collections.abc import Iterable
from functools import partial
from math import inf

from ferrule.backends.portable.base import FLOAT32_MAX, Portable, compiled
from ferrule.backends.sdk import (
    Array,
    LinearWeights,
    RoutedExperts,
    Router,
    RouterParams,
    Routing,
    Tree,
)


class PortableRouter(Portable, Router[Array]):
    """The portable `Router`."""

    @compiled()
    def __call__(self, params: RouterParams[Array], logits: Array) -> Routing[Array]:
        xp, runtime, spec, logits = self.xp, self.runtime, self.spec, self._float32(logits)
        is_softmax = spec.scoring == "softmax"
        scores = runtime.softmax(logits) if is_softmax else runtime.activate("sigmoid", logits)
        merits = scores if spec.choice_bias or spec.num_groups > 1 else logits
        if params.choice_bias is not None:
            merits = merits + params.choice_bias
        merits = self._finite(merits)
        if spec.top_groups < spec.num_groups:
            merits = self._within_top_groups(merits)
        ids = self._top_k(merits, spec.top_k)
        rows = runtime.arange(logits.shape[0])[:, None]
        weights = scores[rows, ids]
        if spec.renormalize:
            weights = weights / (xp.sum(weights, axis=1, keepdims=True) + spec.eps)
        return Routing(ids, weights if params.scales is None else weights * params.scales[ids])

    def _finite(self, x: Array) -> Array:
        """Raises NaN and -inf above what marks a column as taken, so that none is taken twice."""
        return self.xp.where(x > -FLOAT32_MAX, x, -FLOAT32_MAX)

    def _within_top_groups(self, merits: Array) -> Array:
        xp, spec, (rows, experts) = self.xp, self.spec, merits.shape
        size = experts // spec.num_groups
        groups = xp.reshape(merits, (-1, size))
        best_two = groups[self.runtime.arange(groups.shape[0])[:, None], self._top_k(groups, 2)]
        totals = self._finite(xp.reshape(xp.sum(best_two, axis=1), (rows, -1)))
        chosen = self._top_k(totals, spec.top_groups)[:, :, None]
        is_open = xp.any(chosen == self.runtime.arange(experts) // size, axis=1)
        return xp.where(is_open, merits, -inf)

    def _top_k(self, x: Array, k: int) -> Array:
        """Returns each row's `k` best columns. `argmax` settles ties, as not every sort does."""
        xp, columns, chosen = self.xp, self.runtime.arange(x.shape[1]), []
        for _ in range(k):
            chosen.append(self._int32(xp.argmax(x, axis=1, keepdims=True)))
            x = xp.where(columns == chosen[-1], -inf, x)
        return xp.concat(chosen, axis=1)


class PortableRoutedExperts(Portable, RoutedExperts[Array]):
    """The portable experts. One that any row chose runs on every row, so that shapes are static."""

    def pack(self, experts: Iterable[LinearWeights]) -> Tree:
        store = partial(self.device.store, dtype=self.precision.activations)
        return tuple(
            tuple(
                (store(weight), store(biases[index]) if biases else None)
                for index, weight in enumerate(weights)
            )
            for weights, biases in experts
        )

    @compiled()
    def __call__(self, params: Tree, x: Array, routing: Routing[Array]) -> Array:
        xp, runtime = self.xp, self.runtime

        def is_chosen(index: int) -> Array:
            return routing.expert_ids == index

        def add_expert(index: int, out: Array) -> Array:
            *firsts, down = params[index]
            inner = self._activate(*(runtime.linear(x, *each) for each in firsts))
            y, chosen = self._float32(runtime.linear(inner, *down)), is_chosen(index)
            weights = xp.sum(xp.where(chosen, routing.weights, 0.0), axis=1, keepdims=True)
            return xp.where(xp.any(chosen, axis=1, keepdims=True), out + y * weights, out)

        out = xp.zeros_like(x, dtype=xp.float32)
        for index in range(self.spec.num_experts):
            out = runtime.when(partial(is_chosen, index), partial(add_expert, index, out), out)
        return runtime.cast(out, x.dtype)

    def _activate(self, gate: Array, up: Array | None = None) -> Array:
        runtime, clamp = self.runtime, self.spec.clamp
        if clamp is None:
            return runtime.activate(self.spec.activation, gate) * (gate if up is None else up)
        g = self._clip(self._float32(gate), -inf, clamp.limit)
        u = self._clip(self._float32(up), -clamp.limit, clamp.limit)
        return runtime.cast(g * runtime.activate("sigmoid", clamp.alpha * g) * (u + 1), gate.dtype)


OPS: list[type[Portable]] = [PortableRouter, PortableRoutedExperts]
