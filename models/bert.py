"""The BERT family of encoders, which embed texts or score pairs of them."""

from dataclasses import replace

from ferrule.core.config import DenseSpec
from ferrule.core.contract.device import A
from ferrule.core.contract.model import ModelTraits
from ferrule.core.errors import ModelError
from ferrule.models.layers.block import Block, PostNormBlock
from ferrule.models.layers.embedding import TokenEmbedding
from ferrule.models.layers.encoder_attention import EncoderAttention
from ferrule.models.layers.mlp import MLP, get_activation
from ferrule.models.layers.norm import LayerNorm
from ferrule.models.layers.positions import BertPositions
from ferrule.models.transformer import Config, Transformer


class BertModel(Transformer[A]):
    """Post-norm blocks of bidirectional attention, over learned positions and token types."""

    prefixes = ("", "bert.", "roberta.")
    unused_tensors = ("*.position_ids", "*.token_type_ids", "*pooler.dense.*", "cls.*", "lm_head.*")
    classifier_names = "bert.pooler.dense", "classifier"

    @classmethod
    def traits(cls, config: Config) -> ModelTraits:
        for key in ("is_decoder", "add_cross_attention"):
            if config.get(key):
                raise ModelError(f"{key} is not supported in an encoder")
        if (kind := config.get("position_embedding_type") or "absolute") != "absolute":
            raise ModelError(f"position_embedding_type {kind!r} is not supported")
        traits, (first, second) = super().traits(config), cls.classifier_names
        size, labels = config["hidden_size"], len(config.get("id2label") or range(2))
        classifier = (
            DenseSpec(name=first, in_features=size, out_features=size, activation="tanh"),
            DenseSpec(name=second, in_features=size, out_features=labels, activation="identity"),
        )
        return replace(traits, causal=False, classifier=classifier)

    @classmethod
    def make_embedding(cls, config: Config) -> TokenEmbedding[A]:
        return TokenEmbedding("embeddings.word_embeddings", config["hidden_size"])

    @classmethod
    def make_input_layer(cls, config: Config) -> BertPositions[A]:
        return BertPositions(
            num_positions=config["max_position_embeddings"],
            num_types=config["type_vocab_size"],
            norm=LayerNorm("embeddings.LayerNorm", config["hidden_size"], config["layer_norm_eps"]),
        )

    @classmethod
    def make_block(cls, config: Config, index: int) -> Block[A]:
        hidden_size, num_heads = config["hidden_size"], config["num_attention_heads"]
        return PostNormBlock(
            name=f"encoder.layer.{index}",
            mixer=EncoderAttention(
                hidden_size=hidden_size,
                num_heads=num_heads,
                num_kv_heads=num_heads,
                head_size=hidden_size // num_heads,
                qkv_bias=True,
                out_bias=True,
                qkv_names=("attention.self.query", "attention.self.key", "attention.self.value"),
                out_name="attention.output.dense",
            ),
            mixer_norm=LayerNorm(
                "attention.output.LayerNorm", hidden_size, config["layer_norm_eps"]
            ),
            mlp=MLP(
                hidden_size=hidden_size,
                intermediate_size=config["intermediate_size"],
                activation=get_activation(config["hidden_act"]),
                bias=True,
                up_names=("intermediate.dense",),
                down_name="output.dense",
            ),
            mlp_norm=LayerNorm("output.LayerNorm", hidden_size, config["layer_norm_eps"]),
        )
