"""The MPNet family of encoders."""

from dataclasses import replace

from ferrule.core.contract.device import A
from ferrule.core.contract.model import ModelTraits
from ferrule.core.errors import ModelError
from ferrule.models.bert import BertModel
from ferrule.models.layers.block import Block
from ferrule.models.layers.encoder_attention import EncoderAttention, RelativeBias
from ferrule.models.layers.positions import BertPositions
from ferrule.models.transformer import Config

# transformers computes with these, whatever the config says.
_PADDING_ID = 1
_NUM_BUCKETS = 32
_MAX_DISTANCE = 128


class MPNetModel(BertModel[A]):
    """RoBERTa without token types, and with one relative position bias that all blocks share."""

    prefixes = ("", "mpnet.")
    classifier_names = "classifier.dense", "classifier.out_proj"

    @classmethod
    def traits(cls, config: Config) -> ModelTraits:
        if config["relative_attention_num_buckets"] != _NUM_BUCKETS:
            raise ModelError(f"only {_NUM_BUCKETS} relative_attention_num_buckets are supported")
        return replace(super().traits(config), reserved_positions=_PADDING_ID + 1)

    @classmethod
    def make_input_layer(cls, config: Config) -> BertPositions[A]:
        return BertPositions(
            num_positions=config["max_position_embeddings"],
            norm=cls.make_norm(config, "embeddings.LayerNorm"),
            padding_id=_PADDING_ID,
        )

    @classmethod
    def make_block(cls, config: Config, index: int) -> Block[A]:
        norm = cls.make_norm(config, "attention.LayerNorm")
        return replace(super().make_block(config, index), mixer_norm=norm)

    @classmethod
    def make_attention(cls, config: Config) -> EncoderAttention[A]:
        return replace(
            super().make_attention(config),
            qkv_names=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
            out_name="attention.attn.o",
            relative_bias=RelativeBias(
                name="encoder.relative_attention_bias",
                prefixes=cls.prefixes,
                num_buckets=_NUM_BUCKETS,
                max_distance=_MAX_DISTANCE,
            ),
        )
