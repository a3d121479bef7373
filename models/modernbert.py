"""The ModernBERT family of encoders."""

from dataclasses import replace

from ferrule.core.config import DenseSpec
from ferrule.core.contract.device import A
from ferrule.core.contract.model import ModelTraits
from ferrule.models.encoder import Encoder, label_layer
from ferrule.models.layers.base import check_positive
from ferrule.models.layers.block import Block, PreNormBlock
from ferrule.models.layers.embedding import TokenEmbedding
from ferrule.models.layers.encoder_attention import EncoderAttention, multi_head_attention
from ferrule.models.layers.encoder_norm import EmbeddingNorm, SkippedNorm, layer_norm
from ferrule.models.layers.mlp import GatedMLP, get_activation
from ferrule.models.layers.norm import Norm
from ferrule.models.layers.rope import get_rope
from ferrule.models.transformer import Config, layer_type


class ModernBertModel(Encoder[A]):
    """Pre-norm blocks with a gated MLP. Local and global attention each have their own rope."""

    prefixes = ("", "model.")
    unused_tensors = ("head.*", "decoder.*")

    @classmethod
    def traits(cls, config: Config) -> ModelTraits:
        return replace(super().traits(config), classifier_pooling=config["classifier_pooling"])

    @classmethod
    def make_embedding(cls, config: Config) -> TokenEmbedding[A]:
        return TokenEmbedding("embeddings.tok_embeddings", config["hidden_size"])

    @classmethod
    def make_input_layer(cls, config: Config) -> EmbeddingNorm[A]:
        return EmbeddingNorm(cls.make_norm(config, "embeddings.norm"))

    @classmethod
    def make_block(cls, config: Config, index: int) -> Block[A]:
        return PreNormBlock(
            name=f"layers.{index}",
            mixer_norm=cls.make_norm(config, "attn_norm") if index else SkippedNorm(),
            mixer=cls.make_attention(config, index),
            mlp_norm=cls.make_norm(config, "mlp_norm"),
            mlp=GatedMLP(
                hidden_size=config["hidden_size"],
                intermediate_size=config["intermediate_size"],
                activation=get_activation(config["hidden_activation"]),
                bias=config["mlp_bias"],
                up_names=("mlp.Wi",),
                down_name="mlp.Wo",
            ),
        )

    @classmethod
    def make_attention(cls, config: Config, index: int) -> EncoderAttention[A]:
        hidden_size, num_heads = config["hidden_size"], config["num_attention_heads"]
        kind, radius = layer_type(config, index, "full_attention", "sliding_attention"), None
        if kind == "sliding_attention":
            check_positive(local_attention=config["local_attention"])
            radius = config["local_attention"] // 2
        return multi_head_attention(
            hidden_size,
            num_heads,
            bias=config["attention_bias"],
            qkv_names=("attn.Wqkv",),
            out_name="attn.Wo",
            rope=get_rope(config["rope_parameters"][kind], hidden_size // num_heads),
            radius=radius,
        )

    @classmethod
    def make_norm(cls, config: Config, name: str) -> Norm[A]:
        return layer_norm(name, config["hidden_size"], config["norm_eps"], bias=config["norm_bias"])

    @classmethod
    def make_final_norm(cls, config: Config) -> Norm[A]:
        return cls.make_norm(config, "final_norm")

    @classmethod
    def make_classifier(cls, config: Config) -> tuple[DenseSpec, ...]:
        size = config["hidden_size"]
        dense = DenseSpec(
            name="head.dense",
            in_features=size,
            out_features=size,
            activation=get_activation(config["classifier_activation"]),
            bias=config["classifier_bias"],
            norm="head.norm",
            norm_eps=config["norm_eps"],
            norm_bias=config["norm_bias"],
        )
        return dense, label_layer(config, "classifier", size)
