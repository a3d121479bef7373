"""Runs a Llama-like block as one op, on a device that offers a `DecoderBlock`."""

from dataclasses import fields
from typing import Any, cast

from ferrule.core.contract.block import DecoderBlock, DecoderBlockSpec, DecoderBlockWeights
from ferrule.core.contract.device import A
from ferrule.core.contract.fused import GatedMLPSpec
from ferrule.core.contract.ops import Add, Linear, NormSpec
from ferrule.core.tree import Tree
from ferrule.models.layers.attention import SelfAttention
from ferrule.models.layers.base import Builder, ForwardContext
from ferrule.models.layers.block import BaseBlock, Block, PreNormBlock
from ferrule.models.layers.mlp import GatedMLP
from ferrule.models.layers.norm import RMSNorm
from ferrule.models.loader.reader import WeightReader


class FusedBlock(Block[A]):
    """A pre-norm block whose layers only read their weights, for one op that does all the work."""

    mixer: SelfAttention[A]
    mlp: GatedMLP[A]

    def __init__(self, block: Block[A], op: DecoderBlock[A]) -> None:
        super().__init__(**{field.name: getattr(block, field.name) for field in fields(block)})
        self._op = op

    def build(self, builder: Builder[A]) -> None:
        self._cache = builder.add_cache(self._op.kv_owner)
        self._add: Add[A] = builder.ops.get(Add)

    def load(self, reader: WeightReader) -> Tree:
        reader = reader.under(f"{self.name}.")
        qkv, out = self.mixer.read_projections(reader)
        weights = DecoderBlockWeights(
            norms=self.mixer_norm.read(reader) + self.mlp_norm.read(reader),
            qk_norms=self.mixer.read_qk_norms(reader),
            qkv=qkv,
            out=out,
            mlp=self.mlp.read(reader),
        )
        return self._op.pack(weights)

    def __call__(
        self, params: Tree, x: A, residual: A | None, context: ForwardContext[A]
    ) -> tuple[A, None]:
        if residual is not None:  # the block before this one is not fused
            x = self._add(x, residual)
        kv, cache, table = context.kv, self._cache, self.mixer.rope.table(context)
        x, kv[cache] = self._op(params, x, table, kv[cache], context.metas[cache])
        return x, None


def fuse(block: BaseBlock[A], builder: Builder[A]) -> BaseBlock[A]:
    """Returns the block as one op if the device has one that supports it, and else unchanged."""
    if type(block) is not PreNormBlock:
        return block
    spec = _spec(block, builder)
    op: DecoderBlock[A] | None = builder.ops.find(DecoderBlock, spec) if spec else None
    return FusedBlock(block, op) if op else block


def _spec(block: Block[Any], builder: Builder[Any]) -> DecoderBlockSpec | None:
    # The types must be exact, since a subclass may compute something else.
    expected = [RMSNorm, SelfAttention, RMSNorm, GatedMLP]
    if [type(layer) for layer in block.layers()] != expected:
        return None
    mixer, mlp = cast(SelfAttention[Any], block.mixer), cast(GatedMLP[Any], block.mlp)
    mixer.rope.build(builder)
    if not mixer.rope.is_fused or mixer.sinks_name or block.mixer_norm.eps != block.mlp_norm.eps:
        return None
    (qkv, out), attention = mixer.shard(builder), mixer.attention_spec(builder)
    if builder.find_packed(Linear, qkv, mixer.qkv_formats(builder)):
        return None  # a fused block takes floats, and separate ops keep the matrices quantised
    features = {
        "bias": qkv.bias or out.bias or mlp.bias,
        "window": attention.window,
        "qk_norm": mixer.qk_norms,
        "quantization": builder.ops.precision.quantization,
        "tensor_parallel": builder.ops.collectives,
    }
    return DecoderBlockSpec(
        norm=NormSpec(block.mixer_norm.size, block.mixer_norm.eps),
        qkv=qkv,
        attention=attention,
        out=out,
        mlp=GatedMLPSpec(*mlp.shard(builder)),
        extras=attention.extras | {name for name, is_used in features.items() if is_used},
    )
