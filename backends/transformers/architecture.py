"""Finds transformers' class for a checkpoint, and builds it without reading or holding weights."""

import inspect
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers import DynamicCache, PreTrainedConfig, PreTrainedModel, initialization
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from ferrule.core.errors import FerruleError, ModelError

_GENERATIVE = "ForCausalLM", "LMHeadModel", "ForConditionalGeneration"
_FETCHES_KERNELS = re.compile(r"\b(get_kernel|lazy_load_kernel|kernels_fallback_ok)\b")
_CODE_CHOICES = "auto_map", "fusion_config", "attn_implementation", "experts_implementation"
"""The keys by which a config could choose other code than transformers' own, as from the Hub."""
_PLAIN_CACHES = "DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer"
"""transformers' cache layers that hold only keys and values. The last is for a shared cache."""


def find_class_name(architecture: str, config: PreTrainedConfig) -> str | None:
    """Names the class that generates text for a checkpoint, or None if transformers has none."""
    mapped = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type)
    if architecture != mapped and not architecture.endswith(_GENERATIVE):
        return None
    source = _modeling_source(config)
    if f"class {architecture}(" in source:
        return architecture
    return None if source else mapped  # a few model types borrow another family's classes


def class_and_config(
    architecture: str, stored: Mapping[str, Any]
) -> tuple[type[PreTrainedModel], PreTrainedConfig]:
    """Returns a model's class, and a new config for it that selects only plain torch code."""
    config = transformers.CONFIG_MAPPING[stored["model_type"]].from_dict(_plain_code(stored))
    if (name := find_class_name(architecture, config)) is None:
        raise ModelError(f"transformers has no {architecture} that generates text")
    check_structure(config)
    model_class, text = getattr(transformers, name), config.get_text_config()
    if getattr(text, "output_router_logits", False):  # only the training loss reads them
        text.output_router_logits = False
    config = text if model_class.config_class is type(text) else config
    # Left unset, these may be kernels that are fetched from the Hub.
    config._attn_implementation = config._experts_implementation = "eager"
    return model_class, config


def check_structure(config: PreTrainedConfig) -> None:
    """Refuses what shows before the model's code is imported, which may itself fetch kernels."""
    if config.is_encoder_decoder:
        raise ModelError("it is an encoder-decoder model, and cross-attention is not supported")
    source = _modeling_source(config.get_text_config())
    if source and "ALL_ATTENTION_FUNCTIONS" not in source:
        raise ModelError("its layers do not use transformers' attention interface")
    if any(_FETCHES_KERNELS.search(_modeling_source(each)) for each in _all_configs(config)):
        raise ModelError("its code fetches kernels from the Hub, and no remote code may run")
    with running_transformers("its KV cache is made"):
        check_cache_layers(DynamicCache(config=config), config)


def check_cache_layers(cache: DynamicCache, config: PreTrainedConfig) -> None:
    """Refuses a model whose cache in transformers holds anything but keys and values."""
    layer_types = getattr(config.get_text_config(), "layer_types", None) or ()
    for index, layer in enumerate(cache.layers):
        if type(layer).__name__ not in _PLAIN_CACHES:
            kind = layer_types[index] if index < len(layer_types) else type(layer).__name__
            raise ModelError(f"its {kind} layers keep a state other than keys and values")


def build_hollow(model_class: type[PreTrainedModel], config: PreTrainedConfig) -> PreTrainedModel:
    """Builds a float32 model of full size whose parameters take next to no memory.

    Each parameter is a view of a short random vector, in which the rows overlap but differ.
    """
    with torch.device("meta"), initialization.meta_device_safe_creation_ops():
        model: PreTrainedModel = model_class(config).eval()
    for name, buffer in [*model.named_buffers(remove_duplicate=False)]:
        assign(model, name, torch.zeros_like(buffer, device="cpu"))
    model.initialize_weights()  # computes the buffers, such as rope's frequencies
    generator = torch.Generator().manual_seed(0)
    for parameter, names in shared_names(model.named_parameters(remove_duplicate=False)):
        values = torch.rand(sum(parameter.shape) + 1, generator=generator) + 0.5
        view = values.to(parameter.dtype).as_strided(parameter.shape, [1] * parameter.ndim)
        hollow = nn.Parameter(view, requires_grad=False)
        for name in names:
            assign(model, name, hollow)
    return model


def shared_names(tensors: Iterator[tuple[str, Any]]) -> list[tuple[Any, list[str]]]:
    """Lists each tensor once, with all its names. Tied weights have several."""
    found: dict[int, tuple[Any, list[str]]] = {}
    for name, tensor in tensors:
        found.setdefault(id(tensor), (tensor, []))[1].append(name)
    return [*found.values()]


def assign(model: nn.Module, name: str, value: object) -> None:
    """Replaces the parameter, buffer or submodule that has this dotted name."""
    parent, _, attribute = name.rpartition(".")
    module = model.get_submodule(parent)
    if not isinstance(value, torch.Tensor | nn.Module | None):
        delattr(module, attribute)  # or torch insists on another parameter
    setattr(module, attribute, value)


@contextmanager
def running_transformers(doing: str) -> Iterator[None]:
    """Silences transformers' reports, and turns what its code raises into a `ModelError`."""
    logs = transformers.utils.logging
    verbosity, hook = logs.get_verbosity(), logs.set_tqdm_hook(_without_bar)
    logs.set_verbosity_error()
    try:
        yield
    except (FerruleError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # each model raises what it likes
        cause = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
        raise ModelError(f"the model's code fails when {doing} ({cause})") from error
    finally:
        logs.set_verbosity(verbosity)
        logs.set_tqdm_hook(hook)


def _modeling_source(config: PreTrainedConfig) -> str:
    """Returns the text of the modeling files that lie beside a config's class."""
    folder = Path(inspect.getfile(type(config))).parent
    paths = folder.glob("modeling_*.py") if folder.parent.name == "models" else ()
    return "".join(path.read_text(encoding="utf-8") for path in paths)


def _all_configs(config: PreTrainedConfig) -> Iterator[PreTrainedConfig]:
    yield config
    for value in vars(config).values():
        if isinstance(value, PreTrainedConfig):
            yield from _all_configs(value)


def _without_bar(factory: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return factory(*args, **kwargs | {"disable": True})


def _plain_code(stored: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _plain_code(value) if isinstance(value, dict) else value
        for key, value in stored.items()
        if key.lstrip("_") not in _CODE_CHOICES
    }
