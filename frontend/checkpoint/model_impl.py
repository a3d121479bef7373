"""Obeys `--model-impl`: decides whether transformers' own modeling code runs a checkpoint."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import transformers

from ferrule.backends.runner.backend import RunnerBackend
from ferrule.core.config import EngineConfig, EngineOptions, ModelSpec
from ferrule.core.errors import ModelError
from ferrule.core.plugins import Plugins, UnknownArchitectureError
from ferrule.frontend.checkpoint.files import CheckpointFiles
from ferrule.frontend.checkpoint.gguf.files import GGUFFiles
from ferrule.frontend.checkpoint.hf_config import parse_config, text_config, to_plain

_READ_BY_FERRULE = "vocab_size", "max_position_embeddings", "hidden_size"
"""The keys that are read outside a model, and that a config class may know by other names."""


def transformers_configs(
    files: CheckpointFiles, architecture: str, unknown: UnknownArchitectureError | None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the language model's config and the whole one, or refuses what transformers lacks.

    `unknown` is the error that Ferrule has no class, unless `--model-impl` asked for transformers'.
    """
    from ferrule.backends.transformers import architecture as classes  # it imports torch

    try:
        parsed = parse_config(files, files.read_json("config.json") or {})
    except ModelError:
        if unknown is None or architecture in dir(transformers):
            raise
        parsed = None  # an unknown architecture is a better reason than any fault in its config
    if parsed is None or classes.find_class_name(architecture, parsed) is None:
        reason = f"transformers has no {architecture} that generates text for this model_type"
        if isinstance(files, GGUFFiles):
            reason = "transformers' code does not run GGUF files"
        if unknown:
            raise UnknownArchitectureError(f"{unknown}. There is no fallback: {reason}")
        raise files.error(f"--model-impl transformers: {reason}")
    with _refusing(files, architecture):
        classes.check_structure(parsed)
    text = parsed.get_text_config()
    aliased = {key: getattr(text, key) for key in _READ_BY_FERRULE if key in text.attribute_map}
    return text_config(parsed, architecture) | aliased, to_plain(parsed)


def check_servable(
    files: CheckpointFiles, options: EngineOptions, spec: ModelSpec, plugins: Plugins
) -> None:
    """Refuses a model or a flag that transformers' code cannot serve. It reads no weight."""
    from ferrule.backends.transformers.probe import plan_serving

    backend = plugins.choose_backend(options.device)(
        EngineConfig(**{**dict(options), "spec": spec})
    )
    is_torch = isinstance(backend, RunnerBackend) and backend.runtime == "torch"
    with _refusing(files, spec.architecture):
        if not (is_torch and backend.capabilities().eager_ops):
            raise ModelError(f"device {backend.name!r} does not run torch code")
        if options.tensor_parallel_size > 1:
            raise ModelError("--tensor-parallel-size is not supported there")
        if spec.quantization or options.quantization:
            raise ModelError("quantised weights are not supported there")
        if spec.pooling:
            raise ModelError("it pools, and only generation is supported there")
        plan_serving(spec, min(options.max_model_len or spec.max_length, spec.max_length))


@contextmanager
def _refusing(files: CheckpointFiles, architecture: str) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        reason = f"{architecture} cannot be served through transformers' code: {error}"
        raise files.error(reason) from error.__cause__
