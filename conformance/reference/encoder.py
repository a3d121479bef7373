"""The reference for the post-norm encoders."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from ferrule.conformance.reference import ops
from ferrule.conformance.reference.base import Reference, activation_from_name
from ferrule.core.contract.device import HostArray


class ReferenceEncoder(Reference):
    """Runs BERT and RoBERTa."""

    renames: ClassVar[dict[str, str]] = {
        r"^(bert|roberta)\.": "",
        r"\.gamma$": ".weight",
        r"\.beta$": ".bias",
    }

    def hidden(self, token_ids: Sequence[int], second_segment: int | None = None) -> HostArray:
        config, positions = self.config, np.arange(len(token_ids))
        second = len(token_ids) if second_segment is None else second_segment
        types = (positions >= second) * (config["type_vocab_size"] > 1)
        if config["model_type"] != "bert":  # RoBERTa counts from the padding id, skipping padding
            is_text = np.array(token_ids) != config["pad_token_id"]
            positions = config["pad_token_id"] + np.where(is_text, is_text.cumsum(), 0)
        words = "embeddings.word_embeddings"
        x = self.stage(words, "embedding", self.rows(words, token_ids))
        offsets = self.rows("embeddings.position_embeddings", positions)
        offsets += self.rows("embeddings.token_type_embeddings", types)
        x = self._add_norm("embeddings.LayerNorm", x, offsets)
        for index in range(config["num_hidden_layers"]):
            layer = f"encoder.layer.{index}"
            x = self._add_norm(f"{layer}.attention.output.LayerNorm", self._attention(layer, x), x)
            inner = self.linear(f"{layer}.intermediate.dense", x)
            inner = ops.activate(activation_from_name(config["hidden_act"]), inner)
            out = self.stage(f"{layer}.output", "mlp", self.linear(f"{layer}.output.dense", inner))
            x = self._add_norm(f"{layer}.output.LayerNorm", out, x)
        return x

    def _attention(self, layer: str, x: HostArray) -> HostArray:
        module, out = f"{layer}.attention.self", f"{layer}.attention.output.dense"
        projected = (self.linear(f"{module}.{part}", x) for part in ("query", "key", "value"))
        q, k, v = self.stages(module, "linear", *projected)
        size = q.shape[1] // self.config["num_attention_heads"]
        output = ops.attention(q, k, v, size, size**-0.5, None, causal=False)
        x = self.stage(module, "packed_attention", output)
        return self.stage(out, "linear", self.linear(out, x))

    def _add_norm(self, module: str, x: HostArray, residual: HostArray) -> HostArray:
        total, weight, bias = x + residual, self.read(module), self.read(module, "bias")
        normalised = ops.layer_norm(total, weight, bias, self.config["layer_norm_eps"])
        return self.stages(module, "add_layer_norm", normalised, total)[0]
