"""Makes the options classes of flags or of keywords, and reports all that is refused at once."""

import difflib
import logging
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from decimal import Decimal
from typing import Any, TypeVar

from ferrule.core.errors import ConfigError
from ferrule.core.validated import Validated
from ferrule.vllm_flags import FOREIGN_FLAGS, ForeignFlag

logger = logging.getLogger(__name__)

VLLM_NAMES = {
    "num_kv_blocks": "num_gpu_blocks_override",
    "gpu_memory_utilization": "device_memory_utilization",
}
"""A second name of a field."""
SIZES = {
    "max_model_len",
    "max_num_batched_tokens",
    "kv_cache_memory_bytes",
    "max_body_bytes",
    "max_total_body_bytes",
    "max_request_tokens",
}
_SIZE = re.compile(r"(\d{1,20}(?:\.\d{1,20})?)([kmgKMG])")
_MEANING_UNSET = {
    "max_model_len": ("auto", "-1", -1),
    "quantization": ("None",),
    # These are ways of reading the same safetensors files.
    "load_format": ("hf", "fastsafetensors", "instanttensor", "runai_streamer"),
}

_V = TypeVar("_V", bound=Validated)


def make_options(kind: type[_V], chosen: Mapping[str, Any]) -> _V:
    """From the entries of `chosen` that are fields of `kind`. None leaves one at its default."""
    return kind(**_fields(kind, chosen))


def value_problems(
    kinds: Iterable[type[Validated]], chosen: Mapping[str, Any], spell: Callable[[str], str] = str
) -> list[str]:
    """A line for each value that `make_options` would refuse."""
    return [
        f"{spell(name)}: {reason}" if name else reason
        for kind in kinds
        for name, reason in kind.problems(_fields(kind, chosen)).items()
    ]


def foreign_problems(flag: ForeignFlag, spelling: str, value: object) -> list[str]:
    if not flag.accepts(value):
        return [f"{spelling}: {flag.explanation}"]
    logger.info("%s changes nothing: %s", spelling, flag.explanation)
    return []


def refuse(problems: Sequence[str]) -> None:
    """Raises one `ConfigError` that lists them, if there are any."""
    if len(problems) > 1:
        raise ConfigError("\n  ".join([f"{len(problems)} settings are refused:", *problems]))
    if problems:
        raise ConfigError(problems[0])


def check_keywords(keywords: Mapping[str, Any], *kinds: type[Validated]) -> dict[str, Any]:
    """Judges keywords as the command line judges flags. The result is for `make_options`."""
    fields = [name for kind in kinds for name in kind.model_fields]
    foreign = {flag.spellings[0][2:].replace("-", "_"): flag for flag in FOREIGN_FLAGS}
    chosen, problems = dict(keywords), []
    for name, vllm_name in VLLM_NAMES.items():
        if (value := chosen.pop(vllm_name, None)) is not None and chosen.get(name) is None:
            chosen[name] = value
    for name, value in chosen.items():
        if name in fields:
            continue
        if name not in foreign:
            close = difflib.get_close_matches(name, [*fields, *foreign], n=1, cutoff=0.8)
            advice = f"; did you mean {close[0]}?" if close else ""
            problems.append(f"{name}: not a known option{advice}")
        elif value is not None:
            problems += foreign_problems(foreign[name], name, value)
    refuse(problems + value_problems(kinds, chosen))
    return chosen


def _fields(kind: type[Validated], chosen: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: _plain(name, value)
        for name in kind.model_fields
        if (value := chosen.get(name)) is not None and value not in _MEANING_UNSET.get(name, ())
    }


def _plain(name: str, value: object) -> object:
    """A path becomes text, and a size a number: as in vLLM, 32k is 32,000 and 32K is 32,768."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if name not in SIZES or (match := _SIZE.fullmatch(str(value))) is None:
        return value
    number, unit = match.groups()
    return int(Decimal(number) * (1000 if unit.islower() else 1024) ** " kmg".index(unit.lower()))
