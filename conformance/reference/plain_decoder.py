"""The base of the references that follow their family's definition, and not Ferrule's ops."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import ClassVar

import numpy as np

from ferrule.conformance.check import NotRun
from ferrule.conformance.reference import ops, recurrent
from ferrule.conformance.reference.base import Reference, activation_from_name, round_to
from ferrule.conformance.reference.rope import rope_freqs_cis
from ferrule.core.config import Activation
from ferrule.core.contract.device import HostArray


class PlainDecoder(Reference):
    """A decoder whose family supplies its layers. It has no stages, so it cannot be traced."""

    renames: ClassVar[dict[str, str]] = {r"^(model\.|language_model\.)+": ""}
    unknown_settings: ClassVar[tuple[str, ...]] = ()
    """The config's fields for parts that this reference lacks. They must be 0 or false."""
    norm_offset: ClassVar[float] = 0

    @abstractmethod
    def layer(self, index: int, x: HostArray) -> HostArray: ...

    def embed(self, token_ids: Sequence[int]) -> HostArray:
        return self.rows("embed_tokens", token_ids)

    def scale_logits(self, logits: HostArray) -> HostArray:
        return logits

    def hidden(self, token_ids: Sequence[int], second_segment: int | None = None) -> HostArray:
        name = self.config["model_type"]
        if self._observe is not None:
            raise NotRun(f"the suite's reference for {name} does not go op by op")
        if unknown := [each for each in self.unknown_settings if self.config.get(each)]:
            raise NotRun(f"the suite's reference for {name} has no {unknown[0]}")
        x = self.embed(token_ids)
        for index in range(self.config["num_hidden_layers"]):
            x = self.layer(index, x)
        return self.norm("norm", x)

    def logits(self, token_ids: Sequence[int], first: int = 0) -> HostArray:
        is_tied = self.config.get("tie_word_embeddings") or not self.has("lm_head")
        head = "embed_tokens" if is_tied else "lm_head"
        return self.scale_logits(self.linear(head, self.hidden(token_ids)[first:]))

    @property
    def activation(self) -> Activation:
        return activation_from_name(
            self.config.get("hidden_activation") or self.config["hidden_act"]
        )

    def vector(self, module: str, tensor: str = "weight") -> HostArray:
        return ops.to_f64(self.read(module, tensor))

    def norm(self, module: str, x: HostArray, eps: float | None = None) -> HostArray:
        weight = self.vector(module) + self.norm_offset
        return ops.rms_norm(x, weight, eps or self.config["rms_norm_eps"])

    def mlp(self, module: str, x: HostArray) -> HostArray:
        gate, up = (self.linear(f"{module}.{part}_proj", x) for part in ("gate", "up"))
        return self.linear(f"{module}.down_proj", ops.gated(self.activation, gate, up))

    def experts(self, module: str, count: int) -> Iterator[tuple[list[HostArray], list[HostArray]]]:
        return ((matrices, []) for matrices in self.expert_matrices(module, count))

    def rope(self, x: HostArray, head_size: int, layer_type: str | None = None) -> HostArray:
        settings = self.config["rope_parameters"].get(layer_type, self.config["rope_parameters"])
        is_whole = settings["rope_type"] == "proportional"
        rotated = (
            head_size if is_whole else int(head_size * settings.get("partial_rotary_factor", 1))
        )
        freqs_cis = rope_freqs_cis(settings, rotated, np.arange(len(x)))
        return ops.partial_rope(x, freqs_cis, head_size)

    def attend(
        self,
        index: int,
        q: HostArray,
        k: HostArray,
        v: HostArray,
        scale: float,
        sinks: HostArray | None = None,
    ) -> HostArray:
        is_windowed = self.config["layer_types"][index] == "sliding_attention"
        window = self.config["sliding_window"] if is_windowed else None
        size = q.shape[1] // self.config["num_attention_heads"]
        k, v = round_to(k, self.kv_type), round_to(v, self.kv_type)
        return ops.attention(q, k, v, size, scale, window, sinks=sinks)

    def short_conv(self, module: str, x: HostArray) -> HostArray:
        weight = self.vector(module)[:, 0].T
        bias = self.vector(module, "bias") if self.has(module, "bias") else np.zeros(x.shape[1])
        return recurrent.short_conv(weight, bias, self.activation, x)[0]
