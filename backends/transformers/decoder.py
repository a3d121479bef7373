"""Splits a transformers model in two, since the runner takes logits of only some hidden states."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils.generic import ModelOutput

from ferrule.backends.transformers.architecture import assign
from ferrule.backends.transformers.attention import IMPLEMENTATION, Attend, attending_with


class Decoder:
    """A model's body and head. Both are its own code, with any scale or cap on the logits."""

    def __init__(self, model: PreTrainedModel, body: str, output_type: type[ModelOutput]) -> None:
        """Takes over `model`, whose submodule named `body` returns an `output_type`."""
        model.set_attn_implementation(IMPLEMENTATION)
        self.body, self._head = model.get_submodule(body), model
        assign(model, body, _SkippedBody(self.body, output_type))

    @torch.no_grad()
    def hidden_states(
        self, token_ids: Tensor, positions: Tensor, attend: Attend, **arguments: Any
    ) -> Tensor:
        """Runs `[tokens]` of any number of sequences, and returns `[tokens, hidden_size]`."""
        with attending_with(attend):
            output = self.body(
                input_ids=token_ids.long()[:, None],
                position_ids=positions.long()[:, None],
                **{"use_cache": False, "return_dict": True, **arguments},
            )
        hidden: Tensor = output.last_hidden_state[:, 0]
        return hidden

    @torch.no_grad()
    def logits(self, hidden: Tensor) -> Tensor:
        output = self._head(inputs_embeds=hidden[:, None], use_cache=False, return_dict=True)
        logits: Tensor = output.logits[:, 0]
        return logits


class _SkippedBody(nn.Module):
    """Stands in for the body, and returns `inputs_embeds` as its final hidden states."""

    def __init__(self, body: nn.Module, output_type: type[ModelOutput]) -> None:
        super().__init__()
        self._body, self._output_type = body, output_type

    def __getattr__(self, name: str) -> Any:  # a head may read the body's constants
        body = super().__getattr__("_body")
        return body if name == "_body" else getattr(body, name)

    def forward(self, *args: Any, inputs_embeds: Tensor, **kwargs: Any) -> ModelOutput:
        return self._output_type(last_hidden_state=inputs_embeds)
