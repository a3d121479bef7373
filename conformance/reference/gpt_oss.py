"""The reference for gpt-oss."""

from collections.abc import Iterator

from ferrule.conformance.check import NotRun
from ferrule.conformance.reference.base import round_to
from ferrule.conformance.reference.experts import route, routed_experts
from ferrule.conformance.reference.plain_decoder import PlainDecoder
from ferrule.core.contract.device import HostArray
from ferrule.core.contract.experts import ClampedSwiglu, RouterSpec


class ReferenceGptOss(PlainDecoder):
    """gpt-oss: attention with sinks, then clamped experts with biases."""

    def layer(self, index: int, x: HostArray) -> HostArray:
        name = f"layers.{index}"
        x = x + self._attention(index, self.norm(f"{name}.input_layernorm", x))
        x += self._moe(f"{name}.mlp", self.norm(f"{name}.post_attention_layernorm", x))
        return x

    def experts(self, module: str, count: int) -> Iterator[tuple[list[HostArray], list[HostArray]]]:
        """Each matrix is stored transposed, and the gate's columns alternate with up's."""
        if not self.has(module, "gate_up_proj") or self.config.get("quantization_config"):
            raise NotRun("the suite's reference for gpt_oss reads only experts of floats")
        names = "gate_up_proj", "down_proj", "gate_up_proj_bias", "down_proj_bias"
        stored = zip(*(self.read(module, each) for each in names), strict=True)
        for both, down, bias, down_bias in stored:
            matrices = [
                round_to(x.T, self.weight_type) for x in (both[:, ::2], both[:, 1::2], down)
            ]
            yield matrices, [bias[::2], bias[1::2], down_bias]

    def _attention(self, index: int, x: HostArray) -> HostArray:
        name, size = f"layers.{index}.self_attn", self.config["head_dim"]
        q, k, v = (self.linear(f"{name}.{part}_proj", x) for part in "qkv")
        q, k, sinks = self.rope(q, size), self.rope(k, size), self.vector(name, "sinks")
        return self.linear(f"{name}.o_proj", self.attend(index, q, k, v, size**-0.5, sinks))

    def _moe(self, name: str, x: HostArray) -> HostArray:
        config, count = self.config, self.config["num_local_experts"]
        rule = RouterSpec(num_experts=count, top_k=config["num_experts_per_tok"], renormalize=True)
        ids, weights, _ = route(rule, self.linear(f"{name}.router", x))
        clamp = ClampedSwiglu(config["swiglu_limit"], config["swiglu_alpha"])
        return routed_experts(
            x, ids, weights, self.experts(f"{name}.experts", count), "silu", clamp
        )
