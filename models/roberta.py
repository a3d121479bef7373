"""The RoBERTa and XLM-RoBERTa families."""

from dataclasses import replace

from ferrule.core.contract.device import A
from ferrule.core.contract.model import ModelTraits
from ferrule.models.bert import BertModel
from ferrule.models.layers.positions import BertPositions
from ferrule.models.transformer import Config


class RobertaModel(BertModel[A]):
    """BERT with positions that count up from the padding token's id."""

    classifier_names = "classifier.dense", "classifier.out_proj"

    @classmethod
    def traits(cls, config: Config) -> ModelTraits:
        return replace(super().traits(config), reserved_positions=config["pad_token_id"] + 1)

    @classmethod
    def make_input_layer(cls, config: Config) -> BertPositions[A]:
        return replace(super().make_input_layer(config), padding_id=config["pad_token_id"])
