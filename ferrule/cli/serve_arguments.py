"""Reads the arguments of `ferrule serve` as vLLM would, and rewrites them as Typer expects.

Typer has no flags of several values, no `--model` in place of MODEL, no abbreviations and no YAML
file, and it stops at the first flag that it refuses.
"""

import difflib
import json
import re
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from typer.core import TyperCommand, TyperOption

from ferrule.cli.flags import check_flags
from ferrule.core.config import EngineOptions
from ferrule.core.errors import ConfigError
from ferrule.frontend.options import QueueOptions, TextOptions
from ferrule.server.options import HttpOptions
from ferrule.settings import foreign_problems
from ferrule.vllm_flags import FOREIGN_FLAGS, ForeignFlag, Takes

_FLAG = re.compile(r"--?[A-Za-z]")
_JOINED_LEVEL = re.compile(r"^-O(?=\d)")
_JSON_LIST = re.compile(r"\[(?![\da-fA-F]*:)")  # [::1] is a host
_TAKES_JSON_LIST = ("allowed_origins", "allowed_hosts")
_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


@dataclass(frozen=True, slots=True)
class _Flag:
    name: str
    """Shared by its spellings and by its `--no-` form."""
    takes: Takes = "one"
    foreign: ForeignFlag | None = None


class _Use(NamedTuple):
    spelling: str
    value: str | None
    place: str = ""
    """Goes before a refusal, to name the file."""


_Uses = dict[_Flag, list[_Use]]

_MODEL = _Flag("model")


class ServeCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        flags = {"--model": _MODEL}
        for foreign in FOREIGN_FLAGS:
            flag = _Flag(foreign.spellings[0], foreign.takes, foreign)
            flags |= dict.fromkeys(foreign.spellings, flag)
            if foreign.takes == "nothing":
                flags[_opposite(flag.name)] = flag
        for option in self.get_params(ctx):
            if isinstance(option, TyperOption):
                takes: Takes = "several" if option.multiple else "one"
                flag = _Flag(str(option.name), "nothing" if option.is_flag else takes)
                flags |= dict.fromkeys([*option.opts, *option.secondary_opts], flag)

        problems: list[str] = []
        uses, positional = _read_arguments(deque(args), flags, problems)
        if named := uses.get(flags["--config"]):
            with _noting(problems):
                uses = _read_file(str(named[-1].value), flags, problems) | uses
        model = uses.pop(_MODEL, None)
        if not positional and model:
            positional = [str(model[-1].value)]
        elif not positional:
            positional = _take_trailing_model(args, uses)
        own = list(_own_arguments(uses, problems))
        if not problems:
            return super().parse_args(ctx, [*own, "--", *positional])
        # An unknown flag may have taken the model for its value. The other flags are still judged.
        rest = super().parse_args(ctx, [*own, "--", "MODEL"])
        check_flags((EngineOptions, TextOptions, QueueOptions, HttpOptions), ctx.params, problems)
        return rest


@contextmanager
def _noting(problems: list[str], place: str = "") -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        problems.append(f"{place}{error}")


def _opposite(switch: str) -> str:
    return f"--{switch[5:]}" if switch.startswith("--no-") else f"--no-{switch[2:]}"


def _read_arguments(
    words: deque[str], flags: dict[str, _Flag], problems: list[str]
) -> tuple[_Uses, list[str]]:
    uses: _Uses = {}
    positional: list[str] = []
    objects: dict[str, dict[str, Any]] = {}  # by spelling, from `--flag.key value`
    while words:
        word = words.popleft()
        if word == "--":
            positional += words
            break
        if not _FLAG.match(word):
            positional.append(word)
            continue
        written, equals, attached = _JOINED_LEVEL.sub("-O=", word).partition("=")
        written, *keys = written.split(".")
        try:
            spelling = _spelled_out(written.replace("_", "-"), flags)
            values = _take_values(spelling, flags[spelling], attached if equals else None, words)
            if keys:
                _set_key(objects.setdefault(spelling, {}), keys, values[0])
            else:
                uses.setdefault(flags[spelling], []).extend(_Use(spelling, v) for v in values)
        except ConfigError as error:
            problems.append(str(error))
            while words and not _FLAG.match(words[0]):
                words.popleft()
    for spelling, members in objects.items():
        if flags[spelling] in uses or flags[spelling].takes != "one":
            problems.append(f"{spelling}: give it one whole value, with no dotted keys")
        else:
            uses[flags[spelling]] = [_Use(spelling, json.dumps(members))]
    if positional and _MODEL in uses:
        problems.append("--model: the model is already named without the flag")
    return uses, positional


def _spelled_out(written: str, flags: dict[str, _Flag]) -> str:
    """As in argparse, the beginning of a long flag will do if no other flag begins so."""
    if written in flags:
        return written
    longer = sorted(flag for flag in flags if flag.startswith(written) and written[1] == "-")
    if len(longer) == 1:
        return longer[0]
    if longer:
        raise ConfigError(f"{written!r} could be any of {', '.join(longer)}")
    close = difflib.get_close_matches(written, flags, n=1, cutoff=0.8)
    advice = f"did you mean {close[0]}?" if close else "`ferrule serve --help` lists them"
    raise ConfigError(f"{written!r} is not a flag of Ferrule's; {advice}")


def _take_values(
    spelling: str, flag: _Flag, attached: str | None, words: deque[str]
) -> list[str | None]:
    if flag.takes == "nothing":
        if attached is None and flag.foreign and words and words[0].lower() in ("true", "false"):
            attached = words.popleft()  # earlier releases of vLLM take one after some switches
        if attached is not None and (flag.foreign is None or attached.lower() not in _TRUTH):
            raise ConfigError(f"{spelling}: it takes no value")
        return [attached]
    if attached is not None:
        return [attached]
    if not words or words[0].startswith("--"):
        raise ConfigError(f"{spelling}: it needs a value")
    values: list[str | None] = [words.popleft()]
    while flag.takes == "several" and words and not words[0].startswith("-"):
        values.append(words.popleft())
    return values


def _set_key(members: dict[str, Any], keys: list[str], text: str | None) -> None:
    for key in keys[:-1]:
        if not isinstance(members.get(key), dict):
            members[key] = {}
        members = members[key]
    members[keys[-1]] = text
    with suppress(ValueError, RecursionError):
        members[keys[-1]] = json.loads(text or "")


def _take_trailing_model(args: list[str], uses: _Uses) -> list[str]:
    """In `--served-model-name NAME MODEL`, the flag has taken the model for a second name."""
    for flag, its_uses in uses.items():
        # A key that was taken for the model would be sent to the Hub and printed in the error.
        is_safe = flag.takes == "several" and flag.name != "api_key"
        if is_safe and len(its_uses) > 1 and its_uses[-1].value == args[-1]:
            its_uses.pop()
            return args[-1:]
    return []


def _own_arguments(uses: _Uses, problems: list[str]) -> Iterator[str]:
    for flag, its_uses in uses.items():
        if flag.foreign is not None and its_uses:
            spelling, value, place = its_uses[-1]
            is_on = spelling.startswith("--no-") != _TRUTH.get(str(value).lower(), True)
            found = foreign_problems(
                flag.foreign, spelling, is_on if flag.takes == "nothing" else value
            )
            problems += [place + problem for problem in found]
            continue
        for spelling, value, place in its_uses:
            if value is None:
                yield spelling
            elif flag.name in _TAKES_JSON_LIST and _JSON_LIST.match(value):
                with _noting(problems, place):
                    yield from (f"{spelling}={item}" for item in _json_list(spelling, value))
            else:
                yield from (spelling, value)


def _json_list(spelling: str, text: str) -> list[object]:
    try:
        return list(json.loads(text))
    except ValueError as error:
        raise ConfigError(f"{spelling}: it is not a JSON list ({error})") from None


def _read_file(path: str, flags: dict[str, _Flag], problems: list[str]) -> _Uses:
    uses: _Uses = {}
    place = f"--config {path}: "
    for key, node in _settings_in(path):
        with _noting(problems, place):
            spelling = _spelled_out("--" + key.replace("_", "-"), flags)
            if (flag := flags[spelling]) in uses or flag.name in ("config", "help"):
                raise ConfigError(f"{key!r} is set twice, or cannot be set in a file")
            uses[flag] = [_Use(*use, place) for use in _uses_of(spelling, node, flags)]
    return uses


def _settings_in(path: str) -> list[tuple[str, yaml.Node]]:
    """Nodes, whose values stay text: loaded as YAML, the revision 0123 would be the number 83."""
    try:
        # Given bytes, PyYAML takes the encoding from the BOM.
        root = yaml.compose(Path(path).read_bytes(), yaml.SafeLoader)
    except OSError as error:
        raise ConfigError(f"--config {path}: {error.strerror}") from None
    except (yaml.YAMLError, RecursionError) as error:  # its message would quote a line: a key?
        mark = getattr(error, "problem_mark", None)
        place = f" at line {mark.line + 1}" if mark else ""
        raise ConfigError(f"--config {path}: it is not valid YAML{place}") from None
    if root is not None and not isinstance(root, yaml.MappingNode):
        raise ConfigError(f"--config {path}: it must hold lines of the form `flag: value`")
    return [] if root is None else [(str(key.value), node) for key, node in root.value]


def _uses_of(
    spelling: str, node: yaml.Node, flags: dict[str, _Flag]
) -> list[tuple[str, str | None]]:
    flag = flags[spelling]
    if flag.takes == "nothing":
        if (is_on := _TRUTH.get(str(node.value).lower())) is None:
            raise ConfigError(f"{spelling}: it must be true or false")
        return [(spelling if is_on else _opposite(spelling), None)]
    if node.tag.endswith(":null") or (isinstance(node, yaml.SequenceNode) and not node.value):
        if flag.name == "api_key":  # as a template leaves it when its variable is unset
            raise ConfigError(f"{spelling}: it is empty")
        return []
    return [(spelling, value) for value in _values_of(spelling, node, flag)]


def _values_of(spelling: str, node: yaml.Node, flag: _Flag) -> list[str]:
    if isinstance(node, yaml.ScalarNode):
        return [node.value]
    if isinstance(node, yaml.MappingNode) and flag.name == "backend_options":
        return [f"{key.value}={value.value}" for key, value in node.value]
    if flag.takes == "one" and (isinstance(node, yaml.MappingNode) or flag.foreign is not None):
        try:
            return [json.dumps(yaml.safe_load(yaml.serialize(node)))]
        except (yaml.YAMLError, TypeError, ValueError):
            raise ConfigError(f"{spelling}: it cannot be written as JSON") from None
    if flag.takes == "several" and all(isinstance(item, yaml.ScalarNode) for item in node.value):
        return [item.value for item in node.value]
    raise ConfigError(f"{spelling}: it takes {'one value' if flag.takes == 'one' else 'a list'}")
