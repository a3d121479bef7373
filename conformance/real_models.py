"""The shapes of real models, and which of their ops a backend would leave to a fallback.

An op is proved at the sizes that it accepts, which may be none that a real model has.
"""

from contextlib import closing
from typing import Any

from ferrule.backends.runner.model_runner import ModelRunner
from ferrule.conformance.backend_under_test import BackendUnderTest
from ferrule.core.config import EngineConfig, ModelSpec

_LLAMA_1B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500000.0},
    "tie_word_embeddings": True,
}


def llama(**changes: int) -> ModelSpec:
    """Returns the spec of Llama-3.2-1B with changes to its config, and no weight files."""
    config: dict[str, Any] = _LLAMA_1B | changes
    return ModelSpec(
        architecture="LlamaForCausalLM",
        config=config,
        weight_files=(),
        dtype="bfloat16",
        vocab_size=config["vocab_size"],
        max_length=2**17,
    )


REAL_MODELS = {
    "Llama-3.2-1B": llama(),
    "Llama-3.1-8B": llama(
        hidden_size=4096,
        intermediate_size=14336,
        num_hidden_layers=32,
        head_dim=128,
        tie_word_embeddings=False,
    ),
}


def serving_fallbacks(target: BackendUnderTest) -> dict[str, list[str]]:
    """Returns, for `--model` or else each real model, the fallbacks that start-up would log."""
    real = target.real_config
    specs = {real.model: real.spec} if real else REAL_MODELS
    options = target.options() | {"dtype": target.dtype or "auto"}
    target.stop_engine()
    with target.usage.helping():
        return {
            name: _fallbacks(target, EngineConfig(model=name, spec=spec, **options))
            for name, spec in specs.items()
        }


def _fallbacks(target: BackendUnderTest, config: EngineConfig) -> list[str]:
    try:
        with closing(target.backend_class(config).create_executor(target.plugins, 0)) as runner:
            assert isinstance(runner, ModelRunner)
            return runner.choose_ops(None, None).fallbacks
    except Exception as error:  # no failure, since a small device need not fit these models
        return [f"start-up would fail: {error}"]
