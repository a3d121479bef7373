"""The BERT family of encoders."""

from typing import ClassVar

from ferrule.core.config import DenseSpec
from ferrule.core.contract.device import A
from ferrule.core.errors import ModelError
from ferrule.models.encoder import Encoder, label_layer
from ferrule.models.layers.block import Block, PostNormBlock
from ferrule.models.layers.embedding import TokenEmbedding
from ferrule.models.layers.encoder_attention import EncoderAttention, multi_head_attention
from ferrule.models.layers.mlp import MLP, get_activation
from ferrule.models.layers.norm import LayerNorm
from ferrule.models.layers.positions import BertPositions
from ferrule.models.transformer import Config


class BertModel(Encoder[A]):
    """Post-norm blocks of bidirectional attention, over learned positions and token types."""

    prefixes: ClassVar[tuple[str, ...]] = ("", "bert.", "roberta.")
    unused_tensors = ("*.position_ids", "*.token_type_ids", "*pooler.dense.*", "cls.*", "lm_head.*")
    classifier_names = "bert.pooler.dense", "classifier"

    @classmethod
    def make_embedding(cls, config: Config) -> TokenEmbedding[A]:
        return TokenEmbedding("embeddings.word_embeddings", config["hidden_size"])

    @classmethod
    def make_input_layer(cls, config: Config) -> BertPositions[A]:
        if (kind := config.get("position_embedding_type") or "absolute") != "absolute":
            raise ModelError(f"position_embedding_type {kind!r} is not supported")
        return BertPositions(
            num_positions=config["max_position_embeddings"],
            num_types=config["type_vocab_size"],
            norm=cls.make_norm(config, "embeddings.LayerNorm"),
        )

    @classmethod
    def make_block(cls, config: Config, index: int) -> Block[A]:
        return PostNormBlock(
            name=f"encoder.layer.{index}",
            mixer=cls.make_attention(config),
            mixer_norm=cls.make_norm(config, "attention.output.LayerNorm"),
            mlp=MLP(
                hidden_size=config["hidden_size"],
                intermediate_size=config["intermediate_size"],
                activation=get_activation(config["hidden_act"]),
                bias=True,
                up_names=("intermediate.dense",),
                down_name="output.dense",
            ),
            mlp_norm=cls.make_norm(config, "output.LayerNorm"),
        )

    @classmethod
    def make_attention(cls, config: Config) -> EncoderAttention[A]:
        return multi_head_attention(
            config["hidden_size"],
            config["num_attention_heads"],
            bias=True,
            qkv_names=("attention.self.query", "attention.self.key", "attention.self.value"),
            out_name="attention.output.dense",
        )

    @classmethod
    def make_norm(cls, config: Config, name: str) -> LayerNorm[A]:
        return LayerNorm(name, config["hidden_size"], config["layer_norm_eps"])

    @classmethod
    def make_classifier(cls, config: Config) -> tuple[DenseSpec, ...]:
        (first, last), size = cls.classifier_names, config["hidden_size"]
        dense = DenseSpec(name=first, in_features=size, out_features=size, activation="tanh")
        return dense, label_layer(config, last, size)
