"""The reference for Gemma 4, without its experts and its embeddings for each layer."""

from collections.abc import Sequence

import numpy as np

from ferrule.conformance.reference import ops
from ferrule.conformance.reference.plain_decoder import PlainDecoder
from ferrule.core.contract.device import HostArray


class ReferenceGemma4(PlainDecoder):
    """Gemma 4: heads whose size depends on the layer, and last layers that read others' KV."""

    unknown_settings = "enable_moe_block", "hidden_size_per_layer_input"

    def embed(self, token_ids: Sequence[int]) -> HostArray:
        self._latest_kv: dict[str, tuple[HostArray, HostArray]] = {}  # by the type of layer
        return super().embed(token_ids) * float(self.config["hidden_size"] ** 0.5)

    def scale_logits(self, logits: HostArray) -> HostArray:
        cap = self.config["final_logit_softcapping"]
        return cap * np.tanh(logits / cap) if cap else logits

    def layer(self, index: int, x: HostArray) -> HostArray:
        name = f"layers.{index}"
        y = self._attention(index, self.norm(f"{name}.input_layernorm", x))
        x = x + self.norm(f"{name}.post_attention_layernorm", y)
        y = self.mlp(f"{name}.mlp", self.norm(f"{name}.pre_feedforward_layernorm", x))
        x += self.norm(f"{name}.post_feedforward_layernorm", y)
        x *= self.vector(name, "layer_scalar")
        return x

    def _attention(self, index: int, x: HostArray) -> HostArray:
        config, name = self.config, f"layers.{index}.self_attn"
        layer_type, size = config["layer_types"][index], len(self.read(f"{name}.q_norm"))

        def rotated(part: str) -> HostArray:
            normalised = self.norm(f"{name}.{part}_norm", self.linear(f"{name}.{part}_proj", x))
            return self.rope(normalised, size, layer_type)

        if index < config["num_hidden_layers"] - config["num_kv_shared_layers"]:
            v = self.linear(f"{name}.{'v' if self.has(f'{name}.v_proj') else 'k'}_proj", x)
            v = ops.rms_norm(v, np.ones(size), config["rms_norm_eps"])
            self._latest_kv[layer_type] = rotated("k"), v
        out = self.attend(index, rotated("q"), *self._latest_kv[layer_type], scale=1)
        return self.linear(f"{name}.o_proj", out)
