"""Parses `serve` and `run-batch` as vLLM parses them, and reports all problems in one error."""

import argparse
import json
import logging
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from ferrule.cli.config_file import BOOLEANS, is_switch, read_config_file, yaml_to_value
from ferrule.cli.flags import MODEL_HELP, add_flags, check_flags
from ferrule.cli.parser import Parser
from ferrule.core.config import EngineOptions
from ferrule.core.errors import ConfigError
from ferrule.core.validated import Validated
from ferrule.frontend.options import QueueOptions, TextOptions
from ferrule.server.options import HttpOptions
from ferrule.settings import refuse, vllm_flag_problems
from ferrule.vllm_flags import VLLM_ONLY_FLAGS, VllmOnlyFlag

logger = logging.getLogger(__name__)

SERVE_GROUPS: dict[str, type[Validated]] = {
    "server": HttpOptions,
    "queue": QueueOptions,
    "text": TextOptions,
    "engine": EngineOptions,
}
_JSON_LIST = re.compile(r"\[(?![\da-fA-F]*:)")  # [::1] is a host


class _VllmSwitch(argparse.Action):
    """A switch that only vLLM has. Its earlier releases allow `true` or `false` after one."""

    def __call__(self, parser: Any, args: Any, word: Any, spelling: Any = None) -> None:
        if word is not None and word.lower() not in BOOLEANS:
            args.positionals = [*args.positionals, word]  # it is MODEL
        is_on = BOOLEANS.get(str(word).lower(), True)
        setattr(args, self.dest, is_on != spelling.startswith("--no-"))


_ACTIONS: dict[str, dict[str, Any]] = {
    "switch": {"action": _VllmSwitch, "nargs": "?"},
    "one": {},
    "several": {"action": "extend", "nargs": "+"},
}


class ServeParser(Parser):
    """Adds vLLM's forms: `--model`, `--config`, unique prefixes, dotted keys and its own flags."""

    list_nargs = "+"

    def __init__(
        self,
        description: str | None,
        command: str = "serve",
        groups: Mapping[str, type[Validated]] = SERVE_GROUPS,
        vllm_only: Iterable[VllmOnlyFlag] = VLLM_ONLY_FLAGS,
    ) -> None:
        super().__init__(command, description, "MODEL")
        self._groups = groups
        self.exit_on_error = False
        self._problems: list[str] = []
        self._written: dict[str, str] = {}  # each flag as the user gave it, by `dest`
        self.add_argument(
            "positionals", action="extend", nargs="*", metavar="MODEL", help=MODEL_HELP
        )
        self.set_defaults(positionals=[])
        self.add_argument("--model", help="Another way to give MODEL.")
        self.add_argument("--config", metavar="FILE", help="YAML of flags. The command line wins.")
        for title, kind in groups.items():
            add_flags(self, f"{title} options", kind)
        self._vllm_only = {f.name: f for f in vllm_only if f.spellings[0] not in self.flags}
        for name, flag in self._vllm_only.items():
            negation = [f"--no-{flag.spellings[0][2:]}"] if flag.nargs == "switch" else []
            spellings, options = [*flag.spellings, *negation], _ACTIONS[flag.nargs]
            self.add_argument(*spellings, dest=name, help=argparse.SUPPRESS, **options)

    def parse_options(self, argv: list[str]) -> dict[str, Any]:
        """Returns the checked values for `make_options`, or raises `ConfigError`."""
        try:
            args, extra = self.parse_known_args(self.normalize(argv))
        except argparse.ArgumentError as error:
            refuse([*self._problems, f"{error.argument_name}: {error.message}"])
        values = {dest: value for dest, value in vars(args).items() if value is not None}
        positionals = values.pop("positionals") + [word for word in extra if word != "--"]
        if positionals and "model" in values and not self._problems:
            self._problems.append("--model: the model is already named without the flag")
        self._merge_dotted_keys(values)
        if "config" in values:
            values = self._read_config(values["config"]) | values
        if positionals:
            values["model"] = positionals[0]
        elif values.get("model") is None:
            values["model"] = _pop_trailing_model(values, argv)
        self._expand_json_lists(values)
        for name, flag in self._vllm_only.items():
            if values.get(name) is not None:
                spelling = self._written.get(name, flag.spellings[0])
                self._problems += vllm_flag_problems(flag, spelling, values[name])
        if self._problems:
            values["model"] = "MODEL"  # it cannot be told from an unknown flag's value
        elif values["model"] is None:
            self.error("the following arguments are required: MODEL")
        else:
            self.refuse_extra(positionals[1:])
        return check_flags(self._groups.values(), values, self._problems)

    def resolve(self, name: str, value: str | None) -> str:
        if re.fullmatch(r"-O\d", name):
            return name
        name, dot, keys = name.partition(".")
        action = self.flags[spelling := self._complete(name)]
        takes_it = value is None or (action.nargs == "?" and value.lower() in BOOLEANS)
        if is_switch(action) and (dot or not takes_it):
            raise ConfigError(f"{spelling}: it takes no value")
        self._written[action.dest] = spelling
        if dot and (dotted := f"{spelling}.{keys}") not in self.flags:
            self.add_argument(dotted, dest=f"{action.dest}.{keys}", help=argparse.SUPPRESS)
        return spelling + dot + keys

    def refuse_flag(self, problem: str) -> None:
        self._problems.append(problem)

    def _complete(self, name: str) -> str:
        """Returns the flag that `name` spells, or the only one that it is a prefix of."""
        if (name := name.replace("_", "-")) in self.flags:
            return name
        matches = sorted(flag for flag in self.flags if flag.startswith(name) and "." not in flag)
        if not matches or not name.startswith("--"):
            raise ConfigError(self.describe_unknown(name))
        if len(matches) > 1:
            raise ConfigError(f"{name!r} could be any of {', '.join(matches)}")
        logger.info("%s is read as %s", name, matches[0])
        return matches[0]

    def _merge_dotted_keys(self, values: dict[str, Any]) -> None:
        """Replaces the values of `--flag.a.b` and `--flag.c` with one JSON object for `--flag`."""
        objects: dict[str, Any] = {}
        for dotted in [dest for dest in values if "." in dest]:
            *path, key = dotted.split(".")
            node = objects
            for parent in path:
                if not isinstance(node.get(parent), dict):
                    node[parent] = {}
                node = node[parent]
            node[key] = values.pop(dotted)
            with suppress(ValueError, RecursionError):
                node[key] = json.loads(node[key])
        for dest, members in objects.items():
            if dest in values or self.flags[self._written[dest]].nargs:
                problem = "give it one whole value, with no dotted keys"
                self._problems.append(f"{self._written[dest]}: {problem}")
            else:
                values[dest] = json.dumps(members)

    def _expand_json_lists(self, values: dict[str, Any]) -> None:
        for dest in ("allowed_origins", "allowed_hosts"):
            try:
                values[dest] = [
                    str(item)
                    for text in values.pop(dest, None) or ()
                    for item in (json.loads(text) if _JSON_LIST.match(text) else [text])
                ]
            except ValueError as error:
                self._problems.append(f"{self._written[dest]}: it is not a JSON list ({error})")

    def _read_config(self, path: str) -> dict[str, Any]:
        values: dict[str, Any] = {}
        try:
            entries = read_config_file(path)
        except ConfigError as error:
            self._problems.append(f"--config {path}: {error}")
            return values
        for key, node in entries:
            try:
                action = self.flags[spelling := self._complete(f"--{key}")]
                if action.dest in (*values, "config", "help") or "." in key:
                    raise ConfigError(f"{key!r} is set twice, or cannot be set in a file")
                is_own = action.dest not in self._vllm_only
                values[action.dest] = yaml_to_value(node, spelling, action, is_own)
                self._written.setdefault(action.dest, f"--config {path}: {spelling}")
            except ConfigError as error:
                self._problems.append(f"--config {path}: {error}")
        return values


def _pop_trailing_model(values: dict[str, Any], argv: list[str]) -> str | None:
    """Takes MODEL back from the list that swallowed it, as in `--served-model-name NAME MODEL`."""
    for dest, value in values.items():
        # A key that was taken for the model would be sent to the Hub and printed in the error.
        if isinstance(value, list) and dest != "api_key" and value[1:] and value[-1] == argv[-1]:
            return str(value.pop())
    return None
