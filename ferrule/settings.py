"""Builds options objects from flags or `LLM` keywords, and reports all problems in one error."""

import difflib
import logging
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from decimal import Decimal
from typing import Any, TypeVar

from ferrule.core.errors import ConfigError
from ferrule.core.validated import Validated
from ferrule.vllm_flags import VLLM_ONLY_FLAGS, VllmOnlyFlag

logger = logging.getLogger(__name__)

VLLM_NAMES = {
    "num_kv_blocks": "num_gpu_blocks_override",
    "gpu_memory_utilization": "device_memory_utilization",
}
"""Maps each option that has a second name in vLLM to that name."""
SIZE_FIELDS = {
    "max_model_len",
    "max_num_batched_tokens",
    "kv_cache_memory_bytes",
    "max_body_bytes",
    "max_total_body_bytes",
    "max_request_tokens",
}
"""The fields that take a suffix, as in 32k."""
_SIZE = re.compile(r"(\d{1,20}(?:\.\d{1,20})?)([kmgKMG])")
_SAME_AS_UNSET = {
    "max_model_len": ("auto", "-1", -1),
    "quantization": ("None",),
    # These are ways of reading the same safetensors files.
    "load_format": ("hf", "fastsafetensors", "instanttensor", "runai_streamer"),
}

_V = TypeVar("_V", bound=Validated)


def make_options(kind: type[_V], values: Mapping[str, Any]) -> _V:
    """Builds `kind` from the values that are its fields. None leaves a field at its default."""
    return kind(**_fields(kind, values))


def value_problems(
    kinds: Iterable[type[Validated]], values: Mapping[str, Any], spell: Callable[[str], str] = str
) -> list[str]:
    """Returns a message for each value that `make_options` would refuse."""
    return [
        f"{spell(name)}: {reason}" if name else reason
        for kind in kinds
        for name, reason in kind.problems(_fields(kind, values)).items()
    ]


def vllm_flag_problems(flag: VllmOnlyFlag, spelling: str, value: object) -> list[str]:
    """Returns the reason for refusing a flag that only vLLM has, or logs that it is ignored."""
    if not flag.accepts(value):
        return [f"{spelling}: {flag.explanation}"]
    logger.info("%s changes nothing: %s", spelling, flag.explanation)
    return []


def refuse(problems: Sequence[str]) -> None:
    """Raises one `ConfigError` that lists the problems, if there are any."""
    if len(problems) > 1:
        raise ConfigError("\n  ".join([f"{len(problems)} settings are refused:", *problems]))
    if problems:
        raise ConfigError(problems[0])


def check_keywords(keywords: Mapping[str, Any], *kinds: type[Validated]) -> dict[str, Any]:
    """Checks keywords as the command line checks flags, and returns values for `make_options`."""
    fields = [name for kind in kinds for name in kind.model_fields]
    vllm_only = {flag.name: flag for flag in VLLM_ONLY_FLAGS}
    values, problems = dict(keywords), []
    for name, vllm_name in VLLM_NAMES.items():
        if (value := values.pop(vllm_name, None)) is not None and values.get(name) is None:
            values[name] = value
    for name, value in values.items():
        if name in fields:
            continue
        if name not in vllm_only:
            close = difflib.get_close_matches(name, [*fields, *vllm_only], n=1, cutoff=0.8)
            advice = f"; did you mean {close[0]}?" if close else ""
            problems.append(f"{name}: not a known option{advice}")
        elif value is not None:
            problems += vllm_flag_problems(vllm_only[name], name, value)
    refuse(problems + value_problems(kinds, values))
    return values


def _fields(kind: type[Validated], values: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: _convert(name, value)
        for name in kind.model_fields
        if (value := values.get(name)) is not None and value not in _SAME_AS_UNSET.get(name, ())
    }


def _convert(name: str, value: object) -> object:
    """Converts a path to text and a size to a number. As in vLLM, 32k is 32,000 and 32K 32,768."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if name not in SIZE_FIELDS or (match := _SIZE.fullmatch(str(value))) is None:
        return value
    number, unit = match.groups()
    return int(Decimal(number) * (1000 if unit.islower() else 1024) ** " kmg".index(unit.lower()))
