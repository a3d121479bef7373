"""Broken routers and experts, each with one mistake that a kernel is likely to make."""

from dataclasses import replace

import torch
from torch.nn import functional

from ferrule.backends.portable.experts import PortableRoutedExperts, PortableRouter
from ferrule.backends.sdk import Experts, LinearWeights, RouterParams, Routing
from ferrule.core.contract.experts import parts_of
from tests.conformance.faults import caught_by


@caught_by("ops.router")
class BiasIsInTheWeights(PortableRouter):
    def __call__(self, params, logits):
        ids, weights = super().__call__(params, logits)
        if params.choice_bias is None:
            return Routing(ids, weights)
        biased = (logits.sigmoid() + params.choice_bias).gather(1, ids.long())
        return Routing(ids, biased / biased.sum(1, keepdim=True) * params.scales[ids])


@caught_by("ops.router")
class ClosedGroupsAreMaskedWithZero(PortableRouter):
    def _within_top_groups(self, merits):
        return super()._within_top_groups(merits).nan_to_num(neginf=0)


@caught_by("ops.router")
class ChoiceBiasIsBfloat16(PortableRouter):
    def __call__(self, params, logits):
        if params.choice_bias is not None:
            params = params._replace(choice_bias=params.choice_bias.bfloat16().float())
        return super().__call__(params, logits)


@caught_by("ops.router")
class HigherIndexWinsATie(PortableRouter):
    def _top_k(self, x, k):
        return x.shape[1] - 1 - super()._top_k(x.flip(1), k)


@caught_by("ops.router")
class RowOfInfinitiesRepeatsAnExpert(PortableRouter):
    def _finite(self, x):
        return x


@caught_by("ops.router")
class EpsIsAssumed(PortableRouter):
    def __init__(self, spec, ops):
        super().__init__(replace(spec, eps=1e-20), ops)


@caught_by("ops.router")
class ExpertIdsHave8Bits(PortableRouter):
    def __call__(self, params, logits):
        ids, weights = super().__call__(params, logits)
        return Routing(ids % 256, weights)


@caught_by("ops.routed-experts")
class DownBiasIsNotWeighted(PortableRoutedExperts):
    def __call__(self, params, x, routing):
        bare = tuple((*firsts, (down, None)) for *firsts, (down, _) in params)
        out = super().__call__(bare, x, routing)
        if self.spec.bias:
            out += torch.stack([each[-1][1] for each in params])[routing.expert_ids].sum(1)
        return out


@caught_by("ops.routed-experts")
class GateIsClampedFromBelow(PortableRoutedExperts):
    def _activate(self, gate, up=None):
        clamp = self.spec.clamp
        return super()._activate(gate.clamp(min=-clamp.limit) if clamp else gate, up)


@caught_by("ops.routed-experts")
class UngatedReluIsNotSquared(PortableRoutedExperts):
    def _activate(self, gate, up=None):
        return super()._activate(gate, torch.ones_like(gate) if up is None else up)


@caught_by("ops.routed-experts", "full")
class ExpertsAreAlwaysSilu(PortableRoutedExperts):
    def __init__(self, spec, ops):
        super().__init__(replace(spec, activation="silu") if spec.gated else spec, ops)


@caught_by("ops.routed-experts", "full")
class AnExpertTakesAtMost1024Rows(PortableRoutedExperts):
    def __call__(self, params, x, routing):
        chosen = functional.one_hot(routing.expert_ids.long(), self.spec.num_experts)
        has_room = (chosen.sum(1, keepdim=True).cumsum(0) * chosen).sum(2) <= 1024
        return super().__call__(params, x, routing._replace(weights=routing.weights * has_room))


class FusedExperts(Experts):
    """A correct `Experts` of a plugin's own."""

    def __init__(self, spec, ops):
        super().__init__(spec, ops)
        router, experts = parts_of(spec)
        self.router, self.experts = PortableRouter(router, ops), PortableRoutedExperts(experts, ops)

    def pack(self, experts):
        return self.experts.pack(LinearWeights(list(each), []) for each in experts)

    def __call__(self, params, x, router_logits):
        return self.experts(params, x, self.router(RouterParams(), router_logits))


@caught_by("ops.experts")
class AlwaysRenormalises(FusedExperts):
    def __init__(self, spec, ops):
        super().__init__(replace(spec, renormalize=True), ops)


@caught_by("ops.experts")
class ExpertMaskHas64Bits(FusedExperts):
    def __call__(self, params, x, router_logits):
        is_known = torch.arange(self.spec.num_experts) < 64
        return super().__call__(params, x, router_logits.where(is_known, -torch.inf))


@caught_by("ops.experts")
class RouterSoftmaxKeepsItsMaximum(FusedExperts):
    def __call__(self, params, x, router_logits):
        return super().__call__(params, x, router_logits.float().exp().log())
