"""Reads the settings that sentence-transformers stores, and refuses the unsupported ones."""

import logging
from collections.abc import Mapping
from typing import Any

from ferrule.frontend.checkpoint.files import CheckpointFiles, one_line

logger = logging.getLogger(__name__)

MODEL_FILE = "config_sentence_transformers.json"
TRANSFORMER_FILES = [  # early releases named the file after the family
    f"sentence_{family}_config.json"
    for family in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
_LEGACY_NAMES = {
    "model_args": "model_kwargs",
    "tokenizer_args": "processor_kwargs",
    "config_args": "config_kwargs",
}
# sentence-transformers replaces the stored values of these with its caller's.
_HUB_ARGUMENTS = {
    *("cache_dir", "local_files_only", "revision", "subfolder", "token", "trust_remote_code"),
}
# These choose how a model is held and run, and not what it computes.
_RUNTIME_ARGUMENTS = {
    *("attn_implementation", "_attn_implementation", "device_map", "dtype", "torch_dtype"),
    *("add_pooling_layer", "low_cpu_mem_usage", "use_cache", "use_safetensors"),
}
_KNOWN_KEYS = {
    *("backend", "do_lower_case", "max_seq_length", "modality_config", "module_output_name"),
    *("transformer_task", "unpad_inputs", *_LEGACY_NAMES.values()),
}
_OUTPUT_OF_TASK = {
    "embed": ("feature-extraction", "last_hidden_state", "token_embeddings"),
    "score": ("sequence-classification", "logits", "scores"),
    "classify": ("sequence-classification", "logits", "scores"),
}


def model_settings(files: CheckpointFiles) -> dict[str, Any]:
    """Returns `config_sentence_transformers.json`, which counts only beside a `modules.json`."""
    if files.find("modules.json") is None:
        return {}
    settings = files.read_json(MODEL_FILE)
    files.require_verified(MODEL_FILE)
    return settings or {}


def text_settings(files: CheckpointFiles) -> dict[str, Any]:
    """Returns the Transformer module's settings, with legacy keys renamed."""
    return _stored_text_settings(files) if files.find("modules.json") else {}


def default_prompt(settings: Mapping[str, Any]) -> str:
    """Returns the text that sentence-transformers puts before each input by default."""
    name = settings.get("default_prompt_name")
    return (settings["prompts"][name] or "") if name else ""


def tokenizer_arguments(files: CheckpointFiles) -> dict[str, Any]:
    """Returns the stored keywords for `AutoTokenizer.from_pretrained`."""
    arguments = _arguments(files, text_settings(files), "processor_kwargs")
    for key in arguments:
        if key.endswith("_file") or key in ("vocab", "merges"):  # each may be any path
            raise files.error(f"{key} in the Transformer module's tokenizer_args is not supported")
    return arguments


def max_seq_length(files: CheckpointFiles) -> int | None:
    """Returns the length that sentence-transformers truncates inputs to, if one is stored."""
    stated = (
        tokenizer_arguments(files).get("model_max_length")
        or text_settings(files).get("max_seq_length")
        or (files.read_json("tokenizer_config.json") or {}).get("model_max_length")
    )
    return int(stated) if isinstance(stated, int | float) and 1 < stated < 2**31 else None


def check_text_settings(files: CheckpointFiles, task: str, *, has_template: bool) -> None:
    """Refuses unsupported settings that would change the output, and logs the unused ones."""
    settings = _stored_text_settings(files)
    try:
        refused = _unsupported(files, settings, task)
        unused = _unused(settings, model_settings(files))
    except (AttributeError, TypeError) as error:
        raise files.error(f"its pooling files are damaged ({one_line(error)})") from None
    if refused:
        raise files.error(f"these stored settings are not supported: {', '.join(refused)}")
    if files.find("modules.json") is None:
        if has_template and task != "classify":  # which runs as in transformers' pipeline
            raise files.error(
                "with no modules.json, sentence-transformers would pool through the tokenizer's "
                "chat template, which is not supported; add that file or remove the template"
            )
        unused = [
            f"{name} (there is no modules.json)"
            for name in (TRANSFORMER_FILES[0], MODEL_FILE)
            if files.find(name)
        ]
    if unused:
        logger.warning(
            "as in sentence-transformers' encode(), these stored settings have no effect: %s",
            ", ".join(unused),
        )


def _unsupported(files: CheckpointFiles, settings: Mapping[str, Any], task: str) -> list[str]:
    stored_task, output, feature = _OUTPUT_OF_TASK[task]
    modalities = settings.get("modality_config") or {}
    plain = {"method": "forward", "method_output_name": output}
    differs = {
        "transformer_task": settings.get("transformer_task", stored_task) != stored_task,
        "modality_config.message (pooling through a chat template)": "message" in modalities,
        "modality_config.text": modalities.get("text", plain) != plain,
        "module_output_name": settings.get("module_output_name", feature) != feature,
        "processing_kwargs": settings.get("processing_kwargs"),
        "tokenizer_name_or_path": settings.get("tokenizer_name_or_path"),
    }
    found = [key for key, value in differs.items() if value]
    for older in ("model_args", "config_args"):
        keys = _arguments(files, settings, _LEGACY_NAMES[older]).keys() - _RUNTIME_ARGUMENTS
        found += [f"{older}.{key}" for key in sorted(keys)]
    return found


def _unused(settings: Mapping[str, Any], model: Mapping[str, Any]) -> list[str]:
    prompts, used = model.get("prompts") or {}, default_prompt(model)
    return [
        *(key for key, value in settings.items() if value and key not in _KNOWN_KEYS),
        *(f"prompts.{name}" for name, text in prompts.items() if text and text != used),
    ]


def _stored_text_settings(files: CheckpointFiles) -> dict[str, Any]:
    has_modules = files.find("modules.json") is not None
    names = TRANSFORMER_FILES if has_modules else TRANSFORMER_FILES[:1]
    settings: dict[str, Any] = next(filter(None, map(files.read_json, names)), {})
    if has_modules and not settings:
        files.require_verified(TRANSFORMER_FILES[0])
    for older, name in _LEGACY_NAMES.items():
        if older in settings:
            settings[name] = settings.pop(older)
    return settings


def _arguments(files: CheckpointFiles, settings: Mapping[str, Any], group: str) -> dict[str, Any]:
    arguments = settings.get(group) or {}
    if not isinstance(arguments, dict):
        raise files.error(f"the Transformer module's {group} is damaged (it is not a JSON object)")
    return {key: value for key, value in arguments.items() if key not in _HUB_ARGUMENTS}
