"""The `Model` that runs transformers' modeling code over Ferrule's paged attention."""

from collections.abc import MutableSequence, Sequence
from typing import cast

import numpy as np
from torch import Tensor

from ferrule.backends.sdk_torch import torch_dtype
from ferrule.backends.transformers.architecture import assign
from ferrule.backends.transformers.attention import PagedAttend
from ferrule.backends.transformers.decoder import Decoder
from ferrule.backends.transformers.packed import Packer
from ferrule.backends.transformers.probe import AttentionCall, plan_serving
from ferrule.backends.transformers.weights import load_model, place
from ferrule.core.config import ModelSpec
from ferrule.core.contract.attention import Attention, AttentionSpec
from ferrule.core.contract.backend import Settings
from ferrule.core.contract.device import HostArray
from ferrule.core.contract.model import Model, TokenBatch, Weights
from ferrule.core.contract.ops import Ops
from ferrule.core.errors import ModelError
from ferrule.core.tree import Tree
from ferrule.models.layers.positions import padded_positions

_HEAD_ALIGNMENT = 16
"""Heads are padded to a multiple of this, as the fast kernels need."""


class TransformersModel(Model[Tensor]):
    """Any decoder of transformers that passes the probe.

    Unlike other models it holds its weights, and computes outside ops, so no graph may record it.
    """

    shares_caches = True

    def __init__(self, spec: ModelSpec, ops: Ops[Tensor], settings: Settings) -> None:
        self._spec, self._ops, self._max_length = spec, ops, settings.max_model_len
        self._plan = plan = plan_serving(spec, settings.max_model_len)
        self.hidden_size = plan.hidden_size
        specs = [_attention_spec(call, settings) for call in plan.attention_calls]
        self.attentions = [ops.get(Attention, each) for each in specs]
        self._packers = {name: Packer(ops, *use) for name, use in plan.packable.items()}

    def load(self, weights: Weights) -> dict[int, Tensor]:
        """Returns a rope table that rotates nothing, by head size. The model applies its own."""
        model = load_model(self._spec, weights, self._ops.precision)
        for name in self._plan.unused:
            assign(model, name, None)
        place(model, self._spec, self._ops, self._packers)
        self._decoder = Decoder(model, self._plan.body, self._plan.output_type)
        tables = {}
        for size in {op.spec.head_size for op in self.attentions}:
            row = np.array([1, 0], np.float32).repeat(size // 2)
            tables[size] = self._ops.device.store(np.tile(row, (self._max_length, 1)), "float32")
        return tables

    def prepare(self, batch: TokenBatch) -> HostArray:
        return padded_positions(batch)

    def forward(
        self,
        params: Tree,
        token_ids: Tensor,
        kv: Sequence[Tree],
        metas: Sequence[Tree],
        prepared: Tree = None,
    ) -> tuple[Tensor, tuple[Tree, ...]]:
        caches = list(kv) if isinstance(kv, tuple) else cast(MutableSequence[Tree], kv)
        attend = PagedAttend(self.attentions, params, caches, metas)
        hidden = self._decoder.hidden_states(token_ids, prepared, attend)
        if attend.num_calls != len(caches):
            raise ModelError("the model skipped an attention layer, which the probe never saw")
        return hidden.to(torch_dtype(self._ops.precision.activations)).contiguous(), tuple(caches)

    def logits(self, params: Tree, hidden: Tensor) -> Tensor:
        precision = self._ops.precision
        dtype = "float32" if precision.float32_logits else precision.activations
        return self._decoder.logits(hidden).to(torch_dtype(dtype)).contiguous()


def _attention_spec(call: AttentionCall, settings: Settings) -> AttentionSpec:
    return AttentionSpec(
        **call._replace(head_size=call.head_size + -call.head_size % _HEAD_ALIGNMENT)._asdict(),
        block_size=settings.block_size,
        kv_cache_type=settings.kv_cache_type,
    )
