"""The model SDK: the layers that a plugin's architecture is made of, and the fused block op.

It is apart from `sdk` so that finding plugins does not depend on the models. Only the members that
`docs/layers.md` lists are stable.
"""

from ferrule.core.contract.block import DecoderBlock, DecoderBlockSpec, DecoderBlockWeights, KVCache
from ferrule.core.contract.ops import LinearWeights
from ferrule.models.layers.attention import SelfAttention
from ferrule.models.layers.base import (
    Builder,
    FeedForward,
    ForwardContext,
    InputLayer,
    Layer,
    Mixer,
)
from ferrule.models.layers.block import Block, PreNormBlock
from ferrule.models.layers.embedding import EmbeddingScale, LMHead
from ferrule.models.layers.mlp import MLP, GatedMLP, get_activation
from ferrule.models.layers.norm import LayerNorm, Norm, RMSNorm
from ferrule.models.layers.rope import RotaryEmbedding, get_rope
from ferrule.models.llama import LlamaForCausalLM
from ferrule.models.loader.reader import WeightReader
from ferrule.models.loader.shard import Shard
from ferrule.models.registry import built_in_model
from ferrule.models.transformer import Config

__all__ = [
    "MLP",
    "Block",
    "Builder",
    "Config",
    "DecoderBlock",
    "DecoderBlockSpec",
    "DecoderBlockWeights",
    "EmbeddingScale",
    "FeedForward",
    "ForwardContext",
    "GatedMLP",
    "InputLayer",
    "KVCache",
    "LMHead",
    "Layer",
    "LayerNorm",
    "LinearWeights",
    "LlamaForCausalLM",
    "Mixer",
    "Norm",
    "PreNormBlock",
    "RMSNorm",
    "RotaryEmbedding",
    "SelfAttention",
    "Shard",
    "WeightReader",
    "built_in_model",
    "get_activation",
    "get_rope",
]
