"""Builds a `PoolingSpec` from a classifier's config, or from sentence-transformers' files."""

import json
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel, TypeAdapter, ValidationError

from ferrule.core.config import Activation, DenseSpec, PoolingSpec
from ferrule.core.contract.model import ModelTraits
from ferrule.frontend.checkpoint.files import CheckpointFiles, is_inside, one_line
from ferrule.frontend.checkpoint.gguf.files import GGUFFiles
from ferrule.frontend.checkpoint.sentence_transformers_config import (
    MODEL_FILE,
    TRANSFORMER_FILES,
    default_prompt,
    model_settings,
    text_settings,
)
from ferrule.models.encoder import label_layer

_Mode = Literal["mean", "cls", "last"]
_MODES: Mapping[str, _Mode] = {
    "mean": "mean",
    "mean_tokens": "mean",
    "cls": "cls",
    "cls_token": "cls",
    "lasttoken": "last",
}
_ACTIVATIONS: Mapping[str, Activation] = {
    "Identity": "identity",
    "Tanh": "tanh",
    "Sigmoid": "sigmoid",
    "ReLU": "relu",
    "GELU": "gelu",
    "SiLU": "silu",
}
_MODEL_TYPES = ("SentenceTransformer", "CrossEncoder")
_SENTENCE_TRANSFORMERS_FILES = {MODEL_FILE, *TRANSFORMER_FILES, "1_Pooling/config.json"}


class _Module(BaseModel):
    """One entry of `modules.json`."""

    path: str
    type: str

    @property
    def kind(self) -> str:
        return self.type.rpartition(".")[2] if self.type.startswith("sentence_trans") else self.type


def resolve_pooling(
    files: CheckpointFiles, architecture: str, config: Mapping[str, Any], traits: ModelTraits
) -> PoolingSpec | None:
    """Returns how an embedder, reranker or classifier pools. None for a model that generates."""
    if isinstance(files, GGUFFiles) and (mode := files.pooling_mode):
        # The file does not say whether its source normalised. llama.cpp's server always does.
        return PoolingSpec(task="embed", mode=mode, causal=traits.causal, normalize=True)
    try:
        modules = _modules(files)
        has_labels = architecture.endswith("ForSequenceClassification")
        headless = architecture.endswith("Model") and not architecture.endswith("LMHeadModel")
        generates = traits.causal and not (modules or has_labels or headless)
        if "modules.json" in files.unverified:
            # A cache that transformers filled says nothing of that file. Of the models that
            # pool, embedders need it, and so do rerankers whose config.json has no activation.
            needs_none = generates or (
                has_labels and (not _is_reranker(traits) or _declared_activation(config))
            )
            if not needs_none or _SENTENCE_TRANSFORMERS_FILES.intersection(files.names()):
                raise files.never_fetched("modules.json")
        if generates:
            return None
        settings = model_settings(files)
        if (kind := settings.get("model_type")) not in (None, *_MODEL_TYPES):
            raise files.error(f"its model_type in {MODEL_FILE}, {kind}, is not supported")
        if has_labels:
            head = _classifier(files, config, traits, modules)
        else:
            head = _embedder(files, modules) | {"dimensions": settings.get("truncate_dim")}
        return PoolingSpec.model_validate(
            head
            | {
                "causal": traits.causal,
                "lowercase": text_settings(files).get("do_lower_case", False),
                "prompt": default_prompt(settings),
            }
        )
    except (ValidationError, KeyError, TypeError, AttributeError) as error:
        raise files.error(f"its pooling files are damaged ({one_line(error)})") from None


def _modules(files: CheckpointFiles) -> list[_Module]:
    """Returns the modules that `modules.json` lists after the Transformer."""
    if (path := files.find("modules.json")) is None:
        return []
    try:
        modules = TypeAdapter(list[_Module]).validate_python(json.loads(path.read_bytes()))
    except (OSError, ValueError, RecursionError) as error:
        raise files.error(f"modules.json is damaged ({one_line(error)})") from None
    if not modules or (modules[0].kind, modules[0].path) != ("Transformer", ""):
        raise files.error("modules.json must begin with a Transformer in the checkpoint's folder")
    for module in modules:
        if not is_inside(module.path):
            raise files.error(f"modules.json names {module.path!r}, outside the checkpoint")
    return modules[1:]


def _embedder(files: CheckpointFiles, modules: list[_Module]) -> dict[str, Any]:
    if not modules:
        return {"task": "embed", "mode": "mean"}  # as sentence-transformers guesses
    first, *rest = modules
    normalize = bool(rest) and rest[-1].kind == "Normalize"
    dense = rest[:-1] if normalize else rest
    if first.kind != "Pooling" or any(module.kind != "Dense" for module in dense):
        found = ", ".join(module.kind for module in modules)
        raise files.error(f"the modules {found} are not supported; Pooling, Dense, Normalize are")
    if normalize:
        _require_plain(files, rest[-1], files.read_json(f"{rest[-1].path}/config.json") or {})
    layers = [_dense(files, module) for module in dense]
    return {"task": "embed", "mode": _mode(files, first), "layers": layers, "normalize": normalize}


def _config(files: CheckpointFiles, module: _Module) -> dict[str, Any]:
    if (config := files.read_json(f"{module.path}/config.json")) is None:
        raise files.error(f"{module.path}/config.json is missing")
    return config


def _mode(files: CheckpointFiles, module: _Module) -> _Mode:
    config = _config(files, module)
    flagged = [key[13:] for key in config if key.startswith("pooling_mode_") and config[key]]
    modes = config.get("pooling_mode") or flagged or "mean"
    name = modes if isinstance(modes, str) else "+".join(modes)
    if name not in _MODES:
        raise files.error(f"{name} pooling is not supported; mean, cls and lasttoken are")
    if config.get("include_prompt") is False and default_prompt(model_settings(files)):
        raise files.error("pooling that leaves out the prompt (include_prompt) is not supported")
    return _MODES[name]


def _activation(files: CheckpointFiles, name: str) -> Activation:
    if not name.startswith("torch.") or name.rpartition(".")[2] not in _ACTIVATIONS:
        raise files.error(f"the activation {name!r} is not supported")
    return _ACTIVATIONS[name.rpartition(".")[2]]


def _require_plain(files: CheckpointFiles, module: _Module, config: Mapping[str, Any]) -> None:
    names = {config.get("module_input_name"), config.get("module_output_name")}
    if config.get("use_residual") or names - {None, "sentence_embedding"}:
        raise files.error(f"{module.path}: only a plain {module.kind} module is supported")


def _dense(files: CheckpointFiles, module: _Module) -> DenseSpec:
    config = _config(files, module)
    _require_plain(files, module, config)
    if (weights := files.find(f"{module.path}/model.safetensors")) is None:
        raise files.error(f"{module.path} has no model.safetensors, and pickles are not read")
    return DenseSpec(
        name="linear",
        in_features=config["in_features"],
        out_features=config["out_features"],
        activation=_activation(files, config.get("activation_function", "torch.nn.Tanh")),
        bias=config.get("bias", True),
        weight_files=(str(weights),),
    )


def _is_reranker(traits: ModelTraits) -> bool:
    return bool(traits.classifier) and traits.classifier[-1].out_features == 1


def _classifier(
    files: CheckpointFiles, config: Mapping[str, Any], traits: ModelTraits, modules: list[_Module]
) -> dict[str, Any]:
    """Describes a head that gives a logit for each label. An encoder with one is a reranker."""
    if modules:
        raise files.error("modules.json has modules after the checkpoint's own classifier")
    if not traits.classifier:
        if not traits.causal:
            raise files.error("its model class describes no classifier")
        # transformers gives every decoder the same head.
        score = label_layer(config, "score", hidden_size(config), bias=False)
        return {"task": "classify", "mode": "last", "layers": [score]}
    head = {"mode": traits.classifier_pooling, "layers": traits.classifier}
    if _is_reranker(traits):
        declared = model_settings(files).get("activation_fn") or _declared_activation(config)
        activation = _activation(files, declared) if declared else "sigmoid"
        return head | {"task": "score", "score_activation": activation}
    if isinstance(files, GGUFFiles):
        raise files.error(
            "it has several labels, and GGUF does not say whether they exclude one another "
            "(problem_type). Use the model's safetensors"
        )
    return head | {"task": "classify"}


def hidden_size(config: Mapping[str, Any]) -> int:
    """Returns the width of a model's hidden states, or 0 if its config has no usual key for it."""
    return next((int(config[key]) for key in ("hidden_size", "n_embd", "dim") if key in config), 0)


def _declared_activation(config: Mapping[str, Any]) -> str | None:
    newer: str | None = (config.get("sentence_transformers") or {}).get("activation_fn")
    return newer or config.get("sbert_ce_default_activation_function")
