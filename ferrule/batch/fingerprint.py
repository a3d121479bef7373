"""Identifies the model that answers a batch, so that a rerun does not mix in another's results."""

import hashlib
import json
import os
from pathlib import Path

from ferrule.batch.errors import os_errors_as
from ferrule.core.config import EngineConfig, EngineOptions
from ferrule.frontend.options import TextOptions

_ENGINE_FIELDS = {"hf_overrides", "dtype", "quantization", "kv_cache_dtype", "seed"}
_TEXT_LIMITS = {"grammar_timeout", "truncate_long_inputs"}
"""These only decide whether a request fails, and a user changes them to run such lines again."""
_NUM_SAMPLES = 256
_SAMPLE_BYTES = 256


def model_fingerprint(options: EngineOptions, config: EngineConfig, text: TextOptions) -> str:
    """Hashes samples of the weights, and the flags that change replies.

    The path does not count: a checkpoint may move between runs, and training may overwrite one.
    Nor do flags at their defaults, so that a release can add one.
    """
    flags = options.model_dump(mode="json", include=_ENGINE_FIELDS, exclude_defaults=True)
    flags |= text.model_dump(mode="json", exclude=_TEXT_LIMITS, exclude_defaults=True)
    with os_errors_as(options.model):
        if text.chat_template and os.path.isfile(text.chat_template):
            flags["chat_template"] = Path(text.chat_template).read_text(errors="replace")
        if options.load_format == "dummy":
            weights = [options.model]
        else:
            weights = sorted(map(_hash_samples, config.spec.weight_files))
    return hashlib.sha256(json.dumps([weights, flags], sort_keys=True).encode()).hexdigest()[:12]


def _hash_samples(path: str) -> str:
    """Hashes evenly spaced pieces of a file. Reading all of it could take minutes."""
    digest = hashlib.sha256()
    with open(path, "rb", buffering=0) as file:
        size = file.seek(0, os.SEEK_END)
        for index in range(_NUM_SAMPLES):
            digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, size * index // _NUM_SAMPLES))
    return digest.hexdigest()
