"""The base class of the encoders, which embed texts, classify them or score pairs of them."""

from abc import abstractmethod
from dataclasses import replace

from ferrule.core.config import DenseSpec
from ferrule.core.contract.device import A
from ferrule.core.contract.model import ModelTraits
from ferrule.core.errors import ModelError
from ferrule.models.transformer import Config, Transformer


class Encoder(Transformer[A]):
    """A transformer with bidirectional attention. It keeps no KV and generates nothing."""

    @classmethod
    @abstractmethod
    def make_classifier(cls, config: Config) -> tuple[DenseSpec, ...]:
        """Describes the head of the family's `ForSequenceClassification` checkpoints."""

    @classmethod
    def traits(cls, config: Config) -> ModelTraits:
        for key in ("is_decoder", "is_causal", "add_cross_attention"):
            if config.get(key):
                raise ModelError(f"{key} is not supported in an encoder")
        return replace(super().traits(config), causal=False, classifier=cls.make_classifier(config))


def label_layer(config: Config, name: str, size: int, *, bias: bool = True) -> DenseSpec:
    """Describes the last layer of a classifier, which gives a logit for each label."""
    labels = len(config.get("id2label") or range(2))
    return DenseSpec(
        name=name, in_features=size, out_features=labels, activation="identity", bias=bias
    )
