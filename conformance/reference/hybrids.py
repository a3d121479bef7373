"""The references for the decoders with recurrent layers: Qwen3.5 and Granite's hybrids."""

from collections.abc import Sequence

import numpy as np

from ferrule.conformance.reference import ops
from ferrule.conformance.reference.experts import route, routed_experts
from ferrule.conformance.reference.plain_decoder import PlainDecoder
from ferrule.conformance.reference.recurrent import linear_attention
from ferrule.core.contract.device import HostArray
from ferrule.core.contract.experts import RouterSpec
from ferrule.core.contract.recurrent import LinearAttentionParams, LinearAttentionSpec


class ReferenceQwen35(PlainDecoder):
    """Qwen3.5: the gated delta rule or gated attention, then an MLP or experts."""

    norm_offset = 1

    def layer(self, index: int, x: HostArray) -> HostArray:
        name = f"layers.{index}"
        is_recurrent = self.config["layer_types"][index] == "linear_attention"
        mixer = self._delta_net if is_recurrent else self._attention
        x = x + mixer(index, self.norm(f"{name}.input_layernorm", x))
        mlp = self._moe if self.has(f"{name}.mlp.gate") else self.mlp
        x += mlp(f"{name}.mlp", self.norm(f"{name}.post_attention_layernorm", x))
        return x

    def _delta_net(self, index: int, x: HostArray) -> HostArray:
        config, name = self.config, f"layers.{index}.linear_attn"
        spec = LinearAttentionSpec(
            rule="gated_delta",
            num_key_heads=config["linear_num_key_heads"],
            num_value_heads=config["linear_num_value_heads"],
            key_size=config["linear_key_head_dim"],
            value_size=config["linear_value_head_dim"],
        )
        qkv, z, a, b = (self.linear(f"{name}.in_proj_{part}", x) for part in ("qkv", *"zab"))
        params = LinearAttentionParams(
            np.exp(self.vector(name, "A_log")), self.vector(name, "dt_bias")
        )
        out, _ = linear_attention(spec, params, self.short_conv(f"{name}.conv1d", qkv), a, b)
        out = ops.rms_norm(out, self.vector(f"{name}.norm"), config["rms_norm_eps"])
        return self.linear(f"{name}.out_proj", ops.gated("silu", z, out))

    def _attention(self, index: int, x: HostArray) -> HostArray:
        name, size = f"layers.{index}.self_attn", self.config["head_dim"]
        both, k, v = (self.linear(f"{name}.{part}_proj", x) for part in "qkv")
        q, gate = (both.reshape(len(x), -1, 2, size)[:, :, i].reshape(len(x), -1) for i in (0, 1))
        q, k = (self.rope(self.norm(f"{name}.{n}_norm", y), size) for n, y in (("q", q), ("k", k)))
        out = self.attend(index, q, k, v, size**-0.5)
        return self.linear(f"{name}.o_proj", ops.gated("sigmoid", gate, out))

    def _moe(self, name: str, x: HostArray) -> HostArray:
        count, top_k = self.config["num_experts"], self.config["num_experts_per_tok"]
        rule = RouterSpec(num_experts=count, top_k=top_k, renormalize=True)
        ids, weights, _ = route(rule, self.linear(f"{name}.gate", x))
        out = routed_experts(
            x, ids, weights, self.experts(f"{name}.experts", count), self.activation
        )
        gate = self.linear(f"{name}.shared_expert_gate", x)
        out += ops.gated("sigmoid", gate, self.mlp(f"{name}.shared_expert", x))
        return out


class ReferenceGraniteHybrid(PlainDecoder):
    """Granite 4.0 H without experts: Mamba2 or attention, then an MLP, with constant factors."""

    unknown_settings = ("num_local_experts",)

    def embed(self, token_ids: Sequence[int]) -> HostArray:
        return super().embed(token_ids) * float(self.config["embedding_multiplier"])

    def scale_logits(self, logits: HostArray) -> HostArray:
        return logits / float(self.config["logits_scaling"])

    def layer(self, index: int, x: HostArray) -> HostArray:
        name, factor = f"layers.{index}", float(self.config["residual_multiplier"])
        mixer = self._mamba if self.has(f"{name}.mamba.in_proj") else self._attention
        x = x + factor * mixer(index, self.norm(f"{name}.input_layernorm", x))
        y = self.norm(f"{name}.post_attention_layernorm", x)
        gate, up = np.hsplit(self.linear(f"{name}.shared_mlp.input_linear", y), 2)
        inner = ops.gated(self.activation, gate, up)
        x += factor * self.linear(f"{name}.shared_mlp.output_linear", inner)
        return x

    def _mamba(self, index: int, x: HostArray) -> HostArray:
        config, name = self.config, f"layers.{index}.mamba"
        spec = LinearAttentionSpec(
            rule="mamba2",
            num_key_heads=config["mamba_n_groups"],
            num_value_heads=config["mamba_n_heads"],
            key_size=config["mamba_d_state"],
            value_size=config["mamba_d_head"],
            dt_limits=tuple(config["time_step_limit"]),
        )
        keys, _, values = spec.widths
        projected = self.linear(f"{name}.in_proj", x)
        gate, mixed, dt = np.hsplit(projected, [values, -spec.num_value_heads])
        v, k, q = np.hsplit(self.short_conv(f"{name}.conv1d", mixed), [values, values + keys])
        log_rate, dt_bias, skip = (self.vector(name, each) for each in ("A_log", "dt_bias", "D"))
        params = LinearAttentionParams(np.exp(log_rate), dt_bias, skip)
        out, _ = linear_attention(spec, params, np.hstack([q, k, v]), dt)
        group = np.ones(values // spec.num_key_heads)
        out = ops.rms_norm(ops.gated("silu", gate, out), group, config["rms_norm_eps"])
        return self.linear(f"{name}.out_proj", out * self.vector(f"{name}.norm"))

    def _attention(self, index: int, x: HostArray) -> HostArray:
        config, name = self.config, f"layers.{index}.self_attn"
        q, k, v = (self.linear(f"{name}.{part}_proj", x) for part in "qkv")
        if config["position_embedding_type"] == "rope":
            size = q.shape[1] // config["num_attention_heads"]
            q, k = self.rope(q, size), self.rope(k, size)
        out = self.attend(index, q, k, v, config["attention_multiplier"])
        return self.linear(f"{name}.o_proj", out)
