"""The built-in model shapes, and the steps whose ops are timed."""

from collections.abc import Sequence
from dataclasses import dataclass

from ferrule.conformance.real_models import llama
from ferrule.core.config import EngineConfig, ModelSpec
from ferrule.core.contract.backend import Backend
from ferrule.core.errors import ConfigError

_SMALL_LLAMA = llama(
    vocab_size=512,
    hidden_size=128,
    intermediate_size=192,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
)


@dataclass(frozen=True, slots=True)
class Workload:
    """One step, in which each of `sequences` runs `tokens` new tokens after `cached` others."""

    sequences: int
    tokens: int
    cached: int = 0

    def __post_init__(self) -> None:
        if min(self.sequences, self.tokens) < 1 or self.cached < 0:
            raise ConfigError(f"{self!r} needs a sequence, a token, and 0 or more cached tokens")

    @property
    def is_decode(self) -> bool:
        return self.tokens == 1 and self.cached > 0

    @property
    def length(self) -> int:
        return self.cached + self.tokens

    def __str__(self) -> str:
        if self.is_decode:
            return f"decode {self.sequences} at length {self.length}"
        after = f" after {self.cached}" if self.cached else ""
        return f"prefill {self.sequences} x {self.tokens}{after}"


def built_in_model(is_full: bool) -> tuple[str, ModelSpec]:
    """Returns the name and the spec of the model that is timed when the user names none."""
    return ("Llama-3.2-1B", llama()) if is_full else ("a small Llama", _SMALL_LLAMA)


def default_workloads(spec: ModelSpec, is_full: bool) -> list[Workload]:
    """Returns a lone sequence, a batch and a long prompt. A pooling model never decodes."""
    batch, short, prompt, context = (32, 32, 512, 1024) if is_full else (2, 8, 16, 32)
    if spec.pooling:
        return [Workload(1, short), Workload(prompt // short, short), Workload(1, prompt)]
    return [Workload(1, 1, context - 1), Workload(batch, 1, context - 1), Workload(1, prompt)]


def fit_workloads(
    backend_class: type[Backend], config: EngineConfig, wanted: Sequence[Workload]
) -> tuple[EngineConfig, list[Workload]]:
    """Shrinks workloads to what the backend serves, and returns a config just large enough."""
    spec = config.spec
    # Twice the longest, so that an op which visits all of a padded block table pays for it.
    length = min(2 * max(each.length for each in wanted), spec.max_length)
    if spec.needs_whole_prompts:
        length = min(length, backend_class(config).step_limits().max_tokens)
    config = config.model_copy(update={"max_model_len": length})
    limits = backend_class(config).settings.limits

    def fit(workload: Workload) -> Workload:
        if workload.is_decode and not spec.pooling:
            return Workload(
                min(workload.sequences, limits.capacity), 1, min(workload.cached, length - 1)
            )
        tokens = min(workload.tokens, limits.max_tokens, length)
        most = min(limits.capacity, limits.max_prefills, limits.max_tokens // tokens)
        cached = 0 if spec.needs_whole_prompts else min(workload.cached, length - tokens)
        return Workload(
            min(workload.sequences, most), tokens, cached - cached % limits.chunk_alignment
        )

    workloads = list(dict.fromkeys(map(fit, wanted)))
    # The sampler keeps two rows of the vocabulary for each slot.
    slots = max(each.sequences for each in workloads)
    return config.model_copy(update={"max_num_seqs": slots}), workloads
