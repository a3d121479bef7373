"""Generates flags from the pydantic options classes, which hold the defaults and the checks."""

import argparse
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, get_args, get_origin

from ferrule.cli.parser import Parser
from ferrule.core.config import EngineOptions
from ferrule.core.errors import ConfigError
from ferrule.core.validated import Validated
from ferrule.settings import SIZE_FIELDS, VLLM_NAMES, make_options, refuse, value_problems

MODEL_HELP = EngineOptions.model_fields["model"].description
_SHORT_SPELLINGS = {
    "data_parallel_size": "-dp",
    "input_file": "-i",
    "output_file": "-o",
    "nnodes": "-n",
    "node_rank": "-r",
    "quantization": "-q",
    "tensor_parallel_size": "-tp",
    "random_input_len": "--input-len",
    "random_output_len": "--output-len",
}


def add_flags(parser: Parser, title: str, kind: type[Validated], *, as_text: bool = True) -> None:
    """Adds a flag for each field that has a default. A flag that is not given is None.

    With `as_text`, numbers are left for pydantic to read: argparse stops at the first bad one.
    """
    group = parser.add_argument_group(title)
    for name, field in kind.model_fields.items():
        if field.is_required():
            continue
        description = field.description or ""
        members = list(_union_members(field.annotation))
        number = int if int in members else float if float in members else None
        options: dict[str, Any] = {"metavar": "FILE" if name.endswith("_file") else "TEXT"}
        if name == "backend_options":
            options = {"action": "extend", "nargs": parser.list_nargs, "metavar": "KEY=VALUE"}
        elif get_origin(field.annotation) is tuple:
            options |= {"action": "extend", "nargs": parser.list_nargs}
        elif bool in members:
            options = {"action": argparse.BooleanOptionalAction}
        elif number:
            metavar = "SIZE" if name in SIZE_FIELDS else number.__name__.upper()
            options = {"metavar": metavar, "type": str if as_text else number}
        elif choices := [member for member in members if isinstance(member, str)]:
            description += f" One of {', '.join(choices)}."
        if field.default_factory is None and field.default not in (None, (), ""):
            shown = ("off", "on")[field.default] if bool in members else field.default
            description += f" Default: {shown}."
        group.add_argument(
            *_spellings(name), dest=name, help=description.replace("%", "%%"), **options
        )


def engine_parser(command: str, description: str | None) -> Parser:
    """Makes a parser that takes MODEL and the engine's flags."""
    parser = Parser(command, description, "MODEL")
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    add_flags(parser, "engine options", EngineOptions)
    return parser


def engine_options(args: argparse.Namespace) -> EngineOptions:
    return make_options(EngineOptions, check_flags([EngineOptions], vars(args)))


def check_flags(
    kinds: Iterable[type[Validated]], flags: Mapping[str, Any], earlier: Iterable[str] = ()
) -> dict[str, Any]:
    """Returns the values for `make_options`, or refuses `earlier` problems and every bad value."""
    values, problems = dict(flags), list(earlier)
    try:
        values["backend_options"] = parse_backend_options(values.pop("backend_options", None))
    except ConfigError as error:
        problems.append(str(error))
    refuse(problems + value_problems(kinds, values, _name_in_errors))
    return values


def parse_backend_options(pairs: Iterable[str] | None) -> dict[str, str]:
    """Splits KEY=VALUE pairs. Values stay text, since the backend's options know their types."""
    options = {}
    for pair in pairs or ():
        key, equals, value = pair.partition("=")
        if not key or not equals:
            raise ConfigError(f"--backend-option: {pair!r} is not of the form KEY=VALUE")
        options[key.replace("-", "_")] = value
    return options


def first_env(*names: str) -> str | None:
    """Returns the value of the first of these environment variables that is not empty."""
    return next(filter(None, map(os.getenv, names)), None)


def _spellings(name: str) -> list[str]:
    names = ["backend_option" if name == "backend_options" else name, VLLM_NAMES.get(name)]
    flags = ["--" + each.replace("_", "-") for each in names if each]
    return [*flags, _SHORT_SPELLINGS[name]] if name in _SHORT_SPELLINGS else flags


def _name_in_errors(name: str) -> str:
    return "MODEL" if name == "model" else _spellings(name)[0]


def _union_members(annotation: object) -> Iterator[object]:
    """Yields the types and literal values that a union is made of."""
    if not get_args(annotation):
        yield annotation
    for member in get_args(annotation):
        yield from _union_members(member)
