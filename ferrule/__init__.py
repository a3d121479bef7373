"""Ferrule: an LLM inference engine that is easy to port to new hardware."""

from importlib import import_module
from typing import TYPE_CHECKING

from ferrule.core.gc_control import gc_paused_for_start_up

if TYPE_CHECKING:
    from ferrule.async_llm import AsyncLLM
    from ferrule.core.errors import FerruleError
    from ferrule.inputs import TextPrompt, TokensPrompt
    from ferrule.llm import LLM
    from ferrule.outputs import (
        ClassificationOutput,
        ClassificationRequestOutput,
        CompletionOutput,
        EmbeddingOutput,
        EmbeddingRequestOutput,
        RequestOutput,
        ScoringOutput,
        ScoringRequestOutput,
    )
    from ferrule.pooling_params import PoolingParams
    from ferrule.sampling_params import SamplingParams, StructuredOutputsParams

    __version__: str

__all__ = [
    "LLM",
    "AsyncLLM",
    "ClassificationOutput",
    "ClassificationRequestOutput",
    "CompletionOutput",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "FerruleError",
    "PoolingParams",
    "RequestOutput",
    "SamplingParams",
    "ScoringOutput",
    "ScoringRequestOutput",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
]

# Imported on first use: every worker and plugin imports this package, and `LLM` needs transformers.
_MODULE_OF = {
    "LLM": "ferrule.llm",
    "AsyncLLM": "ferrule.async_llm",
    "ClassificationOutput": "ferrule.outputs",
    "ClassificationRequestOutput": "ferrule.outputs",
    "CompletionOutput": "ferrule.outputs",
    "EmbeddingOutput": "ferrule.outputs",
    "EmbeddingRequestOutput": "ferrule.outputs",
    "FerruleError": "ferrule.core.errors",
    "PoolingParams": "ferrule.pooling_params",
    "RequestOutput": "ferrule.outputs",
    "SamplingParams": "ferrule.sampling_params",
    "ScoringOutput": "ferrule.outputs",
    "ScoringRequestOutput": "ferrule.outputs",
    "StructuredOutputsParams": "ferrule.sampling_params",
    "TextPrompt": "ferrule.inputs",
    "TokensPrompt": "ferrule.inputs",
}


def __getattr__(name: str) -> object:
    if name == "__version__":
        return import_module("importlib.metadata").version("ferrule")
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'ferrule' has no attribute {name!r}")
    with gc_paused_for_start_up():  # collections would take a sixth of the import's time
        return getattr(import_module(_MODULE_OF[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
