"""The reference for DeepSeek-V3, which expands the keys and values that Ferrule keeps latent."""

import numpy as np

from ferrule.conformance.reference import ops
from ferrule.conformance.reference.base import round_to
from ferrule.conformance.reference.experts import route, routed_experts
from ferrule.conformance.reference.plain_decoder import PlainDecoder
from ferrule.core.contract.device import HostArray
from ferrule.core.contract.experts import RouterSpec

_LATENT_EPS = 1e-6
"""The latents' norms do not take the config's epsilon."""


class ReferenceDeepseek(PlainDecoder):
    """DeepSeek-V3: latent attention, then an MLP, or grouped experts and a shared one."""

    def layer(self, index: int, x: HostArray) -> HostArray:
        name = f"layers.{index}"
        x = x + self._attention(f"{name}.self_attn", self.norm(f"{name}.input_layernorm", x))
        mlp = self._moe if self.has(f"{name}.mlp.gate") else self.mlp
        x += mlp(f"{name}.mlp", self.norm(f"{name}.post_attention_layernorm", x))
        return x

    def _attention(self, name: str, x: HostArray) -> HostArray:
        config, rope = self.config, self.config["rope_parameters"]
        heads, plain = (len(x), config["num_attention_heads"], -1), config["qk_nope_head_dim"]
        if config["q_lora_rank"]:
            low_rank = self.linear(f"{name}.q_a_proj", x)
            q = self.linear(
                f"{name}.q_b_proj", self.norm(f"{name}.q_a_layernorm", low_rank, _LATENT_EPS)
            )
        else:
            q = self.linear(f"{name}.q_proj", x)
        compressed = self.linear(f"{name}.kv_a_proj_with_mqa", x)
        latent, k_rope = np.hsplit(compressed, [config["kv_lora_rank"]])
        latent = round_to(self.norm(f"{name}.kv_a_layernorm", latent, _LATENT_EPS), self.kv_type)
        k, v = np.dsplit(self.linear(f"{name}.kv_b_proj", latent).reshape(heads), [plain])
        q, q_rope = np.dsplit(q.reshape(heads), [plain])
        q_rope, k_rope = self._rope(q_rope), round_to(self._rope(k_rope[:, None]), self.kv_type)

        scale = (plain + config["qk_rope_head_dim"]) ** -0.5
        if rope["rope_type"] != "default" and rope.get("mscale_all_dim"):
            scale *= (1 + rope["mscale_all_dim"] * np.log(max(rope["factor"], 1)) / 10) ** 2
        scores = np.einsum("qhd,khd->hqk", q, k) + np.einsum("qhd,kd->hqk", q_rope, k_rope[:, 0])
        weights = np.exp(ops.log_softmax(np.where(np.tri(len(x)), scale * scores, -np.inf)))
        out = np.einsum("hqk,khd->qhd", weights, v)
        return self.linear(f"{name}.o_proj", out.reshape(len(x), -1))

    def _rope(self, heads: HostArray) -> HostArray:
        if self.config["rope_interleave"]:
            heads = np.dstack([heads[..., 0::2], heads[..., 1::2]])
        return self.rope(heads, heads.shape[2])

    def _moe(self, name: str, x: HostArray) -> HostArray:
        config, count = self.config, self.config["n_routed_experts"]
        rule = RouterSpec(
            num_experts=count,
            top_k=config["num_experts_per_tok"],
            scoring="sigmoid",
            renormalize=config["norm_topk_prob"],
            num_groups=config["n_group"],
            top_groups=config["topk_group"],
            choice_bias=True,
        )
        bias = self.vector(f"{name}.gate", "e_score_correction_bias")
        ids, weights, _ = route(rule, self.linear(f"{name}.gate", x), bias)
        weights *= config["routed_scaling_factor"]
        out = routed_experts(
            x, ids, weights, self.experts(f"{name}.experts", count), self.activation
        )
        out += self.mlp(f"{name}.shared_experts", x)
        return out
