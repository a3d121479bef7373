"""The reference for the pre-norm decoders."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from ferrule.conformance.reference import ops
from ferrule.conformance.reference.base import Reference, activation_from_name, round_to
from ferrule.conformance.reference.experts import route, routed_experts
from ferrule.conformance.reference.rope import rope_freqs_cis
from ferrule.core.config import Activation
from ferrule.core.contract.device import HostArray
from ferrule.core.contract.experts import RouterSpec


class ReferenceDecoder(Reference):
    """Runs any decoder like Llama or GPT-2. The tensors tell which parts a layer has."""

    renames: ClassVar[dict[str, str]] = {
        r"^(model\.|language_model\.|transformer\.)+": "",
        # Mixtral
        r"block_sparse_moe": "mlp",
        r"\.w1\.": ".gate_proj.",
        r"\.w3\.": ".up_proj.",
        r"\.w2\.": ".down_proj.",
        # GPT-2
        r"^wte": "embed_tokens",
        r"^ln_f": "norm",
        r"^h\.": "layers.",
        r"ln_1": "input_layernorm",
        r"ln_2": "post_attention_layernorm",
        r"attn\.c_attn": "self_attn.qkv_proj",
        r"attn\.c_proj": "self_attn.o_proj",
        r"mlp\.c_fc": "mlp.up_proj",
        r"mlp\.c_proj": "mlp.down_proj",
    }

    def hidden(self, token_ids: Sequence[int], second_segment: int | None = None) -> HostArray:
        return self._hidden(token_ids, 0, np.arange(len(token_ids)))

    def _hidden(self, token_ids: Sequence[int], first: int, positions: HostArray) -> HostArray:
        depth = self.config.get("num_hidden_layers") or self.config["n_layer"]
        residual = self.stage("embed_tokens", "embedding", self.rows("embed_tokens", token_ids))
        if self._is("gemma"):
            residual = self.stage("embed_tokens", "activate", residual * residual.shape[1] ** 0.5)
        if self.has("wpe"):
            residual = self.stage("wpe", "add", residual + self.rows("wpe", positions))
        x = self._norm("layers.0.input_layernorm", residual)
        for index in range(depth):
            # Only the last layer can leave out rows, since each other makes the next one's keys.
            layer, skipped = f"layers.{index}", first if index == depth - 1 else 0
            x, residual = self._attention(index, x, skipped, positions), residual[skipped:]
            if self.has(f"{layer}.pre_feedforward_layernorm"):  # a norm on each side of each part
                x = self._norm(f"{layer}.post_attention_layernorm", x)
                x, residual = self._add_norm(f"{layer}.pre_feedforward_layernorm", x, residual)
                x = self._norm(f"{layer}.post_feedforward_layernorm", self._mlp(f"{layer}.mlp", x))
            else:
                x, residual = self._add_norm(f"{layer}.post_attention_layernorm", x, residual)
                x = self._mlp(f"{layer}.mlp", x)
            following = f"layers.{index + 1}.input_layernorm"
            x, residual = self._add_norm(following if self.has(following) else "norm", x, residual)
        return x

    def logits(
        self, token_ids: Sequence[int], first: int = 0, positions: HostArray | None = None
    ) -> HostArray:
        """Returns the logits from `first` on. `positions` are what rope takes the tokens' to be."""
        positions = np.arange(len(token_ids)) if positions is None else positions
        hidden = self._hidden(token_ids, first, positions)
        is_tied = self.config.get("tie_word_embeddings") or not self.has("lm_head")
        logits = self.linear("embed_tokens" if is_tied else "lm_head", hidden)
        logits = self.stage("lm_head", "linear", logits)
        if self._is("gemma") and (cap := self.config["final_logit_softcapping"]):
            return self.stage("lm_head", "activate", cap * np.tanh(logits / cap))
        return logits

    def _is(self, *model_types: str) -> bool:
        return str(self.config["model_type"]).startswith(model_types)

    def _project(self, module: str, x: HostArray) -> HostArray:
        return self.linear(module, x, transposed=self._is("gpt2"))

    def _apply_norm(self, module: str, x: HostArray) -> tuple[str, HostArray]:
        """Returns the op kind of a norm module, and its result."""
        weight = ops.to_f64(self.read(module)) + self._is("gemma")
        if self._is("gpt2"):
            eps = self.config["layer_norm_epsilon"]
            return "layer_norm", ops.layer_norm(x, weight, self.read(module, "bias"), eps)
        return "rms_norm", ops.rms_norm(x, weight, self.config["rms_norm_eps"])

    def _norm(self, module: str, x: HostArray) -> HostArray:
        return self.stage(module, *self._apply_norm(module, x))

    def _add_norm(self, module: str, x: HostArray, residual: HostArray) -> tuple[HostArray, ...]:
        kind, normalised = self._apply_norm(module, x + residual)
        return self.stages(module, f"add_{kind}", normalised, x + residual)

    def _attention(self, index: int, x: HostArray, first: int, positions: HostArray) -> HostArray:
        config, module = self.config, f"layers.{index}.self_attn"
        heads = config.get("num_attention_heads") or config["n_head"]
        if self.has(f"{module}.qkv_proj"):
            fused = self._project(f"{module}.qkv_proj", x)
            kv_heads = heads if self._is("gpt2") else config["num_key_value_heads"]
            size = fused.shape[1] // (heads + 2 * kv_heads)
            q, k, v = np.split(fused, [heads * size, (heads + kv_heads) * size], 1)
            q = q[first:]
        else:
            q = self._project(f"{module}.q_proj", x[first:])
            k, v = (self._project(f"{module}.{part}_proj", x) for part in "kv")
            size = q.shape[1] // heads
        layer_type = (config.get("layer_types") or ["sliding_attention"] * (index + 1))[index]
        rope = config.get("rope_parameters") or {}
        rope = rope.get(layer_type, rope)
        rotary_dim = int(size * rope.get("partial_rotary_factor", 1))
        if rotary_dim == size:  # else the model is free to reorder each head's features
            q, k, v = self.stages(module, "linear", q, k, v)
        if self.has(f"{module}.q_norm"):
            q, k = (self._apply_norm(f"{module}.{n}_norm", y)[1] for n, y in (("q", q), ("k", k)))
        if not self._is("gpt2"):
            freqs_cis = rope_freqs_cis(rope, rotary_dim, positions)
            q = ops.partial_rope(q, freqs_cis[first:], size)
            k = ops.partial_rope(k, freqs_cis, size)

        is_windowed = layer_type == "sliding_attention" and not self._is("llama", "gpt2")
        output = ops.attention(
            q,
            round_to(k, self.kv_type),
            round_to(v, self.kv_type),
            size,
            self._scale(index, size),
            config.get("sliding_window") if is_windowed else None,
            config["attn_logit_softcapping"] if self._is("gemma2") else None,
        )
        x, out = self.stage(module, "attention", output), f"{module}.o_proj"
        return self.stage(out, "linear", self._project(out, x))

    def _scale(self, index: int, head_size: int) -> float:
        config = self.config
        if self._is("gpt2"):
            depth = index + 1 if config["scale_attn_by_inverse_layer_idx"] else 1
            return float(head_size ** (-0.5 * config["scale_attn_weights"]) / depth)
        return float((config["query_pre_attn_scalar"] if self._is("gemma") else head_size) ** -0.5)

    def _activation(self) -> Activation:
        keys = "hidden_activation", "hidden_act", "activation_function"
        return activation_from_name(next(filter(None, map(self.config.get, keys))))

    def _mlp(self, module: str, x: HostArray) -> HostArray:
        activation, down = self._activation(), f"{module}.down_proj"
        if self.has(f"{module}.gate"):
            router = self.stage(f"{module}.gate", "linear", self.linear(f"{module}.gate", x))
            renormalize = self._is("mixtral") or self.config["norm_topk_prob"]
            top_k, experts = self.config["num_experts_per_tok"], f"{module}.experts"
            rule = RouterSpec(num_experts=router.shape[1], top_k=top_k, renormalize=renormalize)
            tensors = ((each, ()) for each in self.expert_matrices(experts, rule.num_experts))
            output = routed_experts(x, *route(rule, router)[:2], tensors, activation)
            return self.stage(experts, "experts", output)
        if self._is("gpt2"):
            inner = ops.activate(activation, self._project(f"{module}.up_proj", x))
            return self.stage(module, "mlp", self._project(down, inner))
        if self.has(f"{module}.gate_up_proj"):
            gate, up = np.split(self.linear(f"{module}.gate_up_proj", x), 2, 1)
        else:
            gate, up = (self.linear(f"{module}.{part}_proj", x) for part in ("gate", "up"))
        return self.stage(module, "gated_mlp", self.linear(down, ops.gated(activation, gate, up)))
