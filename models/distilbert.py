"""The DistilBERT family of encoders."""

from ferrule.core.config import DenseSpec
from ferrule.core.contract.device import A
from ferrule.models.encoder import Encoder, label_layer
from ferrule.models.layers.block import Block, PostNormBlock
from ferrule.models.layers.embedding import TokenEmbedding
from ferrule.models.layers.encoder_attention import multi_head_attention
from ferrule.models.layers.mlp import MLP, get_activation
from ferrule.models.layers.norm import LayerNorm
from ferrule.models.layers.positions import BertPositions
from ferrule.models.transformer import Config

_NORM_EPS = 1e-12  # the config has no key for it


class DistilBertModel(Encoder[A]):
    """BERT without token types, under other names for its tensors and its config's keys."""

    prefixes = ("", "distilbert.")
    unused_tensors = ("*.position_ids", "vocab_*")

    @classmethod
    def make_embedding(cls, config: Config) -> TokenEmbedding[A]:
        return TokenEmbedding("embeddings.word_embeddings", config["dim"])

    @classmethod
    def make_input_layer(cls, config: Config) -> BertPositions[A]:
        # With `sinusoidal_pos_embds` too, the checkpoint stores the table.
        return BertPositions(
            num_positions=config["max_position_embeddings"],
            norm=LayerNorm("embeddings.LayerNorm", config["dim"], _NORM_EPS),
        )

    @classmethod
    def make_blocks(cls, config: Config) -> list[Block[A]]:
        return [cls.make_block(config, index) for index in range(config["n_layers"])]

    @classmethod
    def make_block(cls, config: Config, index: int) -> Block[A]:
        hidden_size = config["dim"]
        return PostNormBlock(
            name=f"transformer.layer.{index}",
            mixer=multi_head_attention(
                hidden_size,
                config["n_heads"],
                bias=True,
                qkv_names=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
                out_name="attention.out_lin",
            ),
            mixer_norm=LayerNorm("sa_layer_norm", hidden_size, _NORM_EPS),
            mlp=MLP(
                hidden_size=hidden_size,
                intermediate_size=config["hidden_dim"],
                activation=get_activation(config["activation"]),
                bias=True,
                up_names=("ffn.lin1",),
                down_name="ffn.lin2",
            ),
            mlp_norm=LayerNorm("output_layer_norm", hidden_size, _NORM_EPS),
        )

    @classmethod
    def make_classifier(cls, config: Config) -> tuple[DenseSpec, ...]:
        size = config["dim"]
        return (
            DenseSpec(
                name="pre_classifier", in_features=size, out_features=size, activation="relu"
            ),
            label_layer(config, "classifier", size),
        )
