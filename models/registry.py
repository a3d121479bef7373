"""Maps each `architectures` name in a checkpoint's config.json to the class that runs it."""

from collections.abc import Mapping
from typing import Any

from ferrule.core.contract.model import Model
from ferrule.core.errors import ModelError
from ferrule.core.hooks import hookimpl
from ferrule.models.bert import BertModel
from ferrule.models.deepseek_v3 import DeepseekV3ForCausalLM, Mistral4ForCausalLM
from ferrule.models.distilbert import DistilBertModel
from ferrule.models.gemma2 import Gemma2ForCausalLM
from ferrule.models.gemma3 import Gemma3ForCausalLM
from ferrule.models.gemma4 import Gemma4ForCausalLM
from ferrule.models.glm4_moe import Glm4MoeForCausalLM
from ferrule.models.gpt2 import GPT2LMHeadModel
from ferrule.models.gpt_oss import GptOssForCausalLM
from ferrule.models.granite_hybrid import GraniteMoeHybridForCausalLM
from ferrule.models.lfm2 import Lfm2ForCausalLM, Lfm2MoeForCausalLM
from ferrule.models.llama import LlamaForCausalLM
from ferrule.models.minimax_m2 import MiniMaxM2ForCausalLM
from ferrule.models.ministral3 import Ministral3ForCausalLM, Mistral3ForConditionalGeneration
from ferrule.models.mistral import MistralForCausalLM
from ferrule.models.mixtral import MixtralForCausalLM
from ferrule.models.modernbert import ModernBertModel
from ferrule.models.mpnet import MPNetModel
from ferrule.models.nemotron_h import NemotronHForCausalLM
from ferrule.models.phi3 import Phi3ForCausalLM
from ferrule.models.qwen2 import Qwen2ForCausalLM
from ferrule.models.qwen3 import Qwen3ForCausalLM
from ferrule.models.qwen3_5 import Qwen3_5ForCausalLM, Qwen3_5MoeForCausalLM, Qwen3NextForCausalLM
from ferrule.models.qwen3_moe import Qwen3MoeForCausalLM
from ferrule.models.roberta import RobertaModel
from ferrule.models.smollm3 import SmolLM3ForCausalLM

_ARCHITECTURES: dict[type[Model[Any]], list[str]] = {
    # Decoders. One that is saved without its head, as `LlamaModel` is, runs as an embedder.
    DeepseekV3ForCausalLM: [
        "DeepseekV3ForCausalLM",
        "Glm4MoeLiteForCausalLM",
        "KimiK25ForConditionalGeneration",
        "Kimi_K25ForConditionalGeneration",
    ],
    Gemma2ForCausalLM: ["Gemma2ForCausalLM", "Gemma2Model", "Gemma2ForSequenceClassification"],
    Gemma3ForCausalLM: ["Gemma3ForCausalLM", "Gemma3ForConditionalGeneration"],
    Gemma4ForCausalLM: [
        "Gemma4ForCausalLM",
        "Gemma4ForConditionalGeneration",
        "Gemma4UnifiedForCausalLM",
        "Gemma4UnifiedForConditionalGeneration",
    ],
    Glm4MoeForCausalLM: ["Glm4MoeForCausalLM"],
    GPT2LMHeadModel: ["GPT2LMHeadModel", "GPT2ForSequenceClassification"],
    GptOssForCausalLM: ["GptOssForCausalLM"],
    GraniteMoeHybridForCausalLM: ["GraniteMoeHybridForCausalLM"],
    Lfm2ForCausalLM: ["Lfm2ForCausalLM", "Lfm2VlForConditionalGeneration"],
    Lfm2MoeForCausalLM: ["Lfm2MoeForCausalLM"],
    LlamaForCausalLM: ["LlamaForCausalLM", "LlamaModel", "LlamaForSequenceClassification"],
    MiniMaxM2ForCausalLM: ["MiniMaxM2ForCausalLM"],
    Ministral3ForCausalLM: ["Ministral3ForCausalLM"],
    Mistral3ForConditionalGeneration: ["Mistral3ForConditionalGeneration"],
    Mistral4ForCausalLM: ["Mistral4ForCausalLM"],
    MistralForCausalLM: ["MistralForCausalLM", "MistralModel", "MistralForSequenceClassification"],
    MixtralForCausalLM: ["MixtralForCausalLM", "MixtralModel"],
    NemotronHForCausalLM: ["NemotronHForCausalLM"],
    Phi3ForCausalLM: ["Phi3ForCausalLM", "Phi3Model"],
    Qwen2ForCausalLM: ["Qwen2ForCausalLM", "Qwen2Model", "Qwen2ForSequenceClassification"],
    Qwen3_5ForCausalLM: ["Qwen3_5ForCausalLM", "Qwen3_5ForConditionalGeneration"],
    Qwen3_5MoeForCausalLM: ["Qwen3_5MoeForCausalLM", "Qwen3_5MoeForConditionalGeneration"],
    Qwen3ForCausalLM: ["Qwen3ForCausalLM", "Qwen3Model", "Qwen3ForSequenceClassification"],
    Qwen3MoeForCausalLM: ["Qwen3MoeForCausalLM", "Qwen3MoeModel"],
    Qwen3NextForCausalLM: ["Qwen3NextForCausalLM"],
    SmolLM3ForCausalLM: ["SmolLM3ForCausalLM"],
    # Encoders.
    BertModel: ["BertModel", "BertForMaskedLM", "BertForSequenceClassification"],
    DistilBertModel: [
        "DistilBertModel",
        "DistilBertForMaskedLM",
        "DistilBertForSequenceClassification",
    ],
    ModernBertModel: [
        "ModernBertModel",
        "ModernBertForMaskedLM",
        "ModernBertForSequenceClassification",
    ],
    MPNetModel: ["MPNetModel", "MPNetForMaskedLM", "MPNetForSequenceClassification"],
    RobertaModel: [
        *("RobertaModel", "RobertaForMaskedLM", "RobertaForSequenceClassification"),
        *("XLMRobertaModel", "XLMRobertaForMaskedLM", "XLMRobertaForSequenceClassification"),
    ],
}


@hookimpl
def ferrule_register_models() -> Mapping[str, type[Model[Any]]]:
    """Registers the built-in families, through the same hook that a plugin uses."""
    return {name: model for model, names in _ARCHITECTURES.items() for name in names}


def built_in_model(architecture: str) -> type[Model[Any]]:
    """Returns Ferrule's own class for an architecture, for a plugin to subclass."""
    models = ferrule_register_models()
    if architecture not in models:
        raise ModelError(f"{architecture!r} is not built in; these are: {', '.join(models)}")
    return models[architecture]
