"""Makes a flag of each field of an options class, which alone holds the defaults and the checks."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Annotated, Any, get_args, get_origin

import typer
from pydantic.fields import FieldInfo

from ferrule.core.config import EngineOptions
from ferrule.core.errors import ConfigError
from ferrule.core.validated import Validated
from ferrule.settings import SIZES, VLLM_NAMES, make_options, refuse, value_problems

_SHORT_SPELLINGS = {
    "data_parallel_size": "-dp",
    "nnodes": "-n",
    "node_rank": "-r",
    "quantization": "-q",
    "tensor_parallel_size": "-tp",
}


def with_engine_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Replaces the command's first parameter, an `EngineOptions`, with MODEL and the flags.

    Any other parameter whose type is an options class becomes that class's flags too.
    """
    first, *rest = inspect.signature(command).parameters.values()
    groups: dict[str, type[Validated]] = {
        parameter.name: parameter.annotation
        for parameter in rest
        if inspect.isclass(parameter.annotation) and issubclass(parameter.annotation, Validated)
    } | {first.name: EngineOptions}

    def run(**arguments: Any) -> None:
        chosen = check_flags(groups.values(), arguments)
        options = {group: make_options(kind, chosen) for group, kind in groups.items()}
        command(**options, **{own.name: arguments[own.name] for own in plain})

    plain = [own for own in rest if own.name not in groups]
    parameters = [
        *(own.replace(kind=own.KEYWORD_ONLY) for own in plain),
        *(_parameter(*field) for kind in groups.values() for field in kind.model_fields.items()),
    ]
    run.__name__, run.__doc__ = command.__name__, command.__doc__
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    run.__dict__["__signature__"] = inspect.Signature(parameters)
    return run


def check_flags(
    kinds: Iterable[type[Validated]], arguments: Mapping[str, Any], earlier: Iterable[str] = ()
) -> dict[str, Any]:
    """Refuses every bad value, along with `earlier` problems. The result is for `make_options`."""
    chosen = {name: value for name, value in arguments.items() if value != ()}
    problems = list(earlier)
    try:
        chosen["backend_options"] = backend_options(chosen.pop("backend_options", None) or ())
    except ConfigError as error:
        problems.append(str(error))
    refuse(problems + value_problems(kinds, chosen, lambda name: _spellings(name)[0]))
    return chosen


def _spellings(name: str) -> list[str]:
    if name == "model":
        return ["MODEL"]
    names = ["backend_option" if name == "backend_options" else name, VLLM_NAMES.get(name)]
    flags = ["--" + each.replace("_", "-") for each in names if each]
    return [*flags, _SHORT_SPELLINGS[name]] if name in _SHORT_SPELLINGS else flags


def _parameter(name: str, field: FieldInfo) -> inspect.Parameter:
    keyword = inspect.Parameter.KEYWORD_ONLY
    if field.is_required():
        argument = typer.Argument(metavar=name.upper(), help=field.description)
        return inspect.Parameter(name, keyword, annotation=Annotated[str, argument])

    spellings, description = _spellings(name), field.description or ""
    members = list(_members(field.annotation))
    # Numbers stay text, since Typer would stop at the first that it cannot read.
    kind: Any = bool if bool in members else str
    metavar = "INTEGER" if int in members else "FLOAT" if float in members else None
    if name == "backend_options":
        kind, metavar = list[str], "KEY=VALUE"
    elif name in SIZES:
        metavar = "SIZE"
    elif get_origin(field.annotation) is tuple:
        kind, metavar = list[str], "TEXT..."
    elif kind is bool:
        spellings = [f"{flag}/--no-{flag.removeprefix('--')}" for flag in spellings]
    elif choices := [member for member in members if isinstance(member, str)]:
        description += f" One of {', '.join(choices)}."
    if field.default_factory is None and field.default not in (None, (), ""):
        shown = ("off", "on")[field.default] if kind is bool else field.default
        description += f" Default: {shown}."
    option = typer.Option(*spellings, metavar=metavar, help=description, show_default=False)
    return inspect.Parameter(name, keyword, default=None, annotation=Annotated[kind | None, option])


def _members(annotation: object) -> Iterator[object]:
    """The types and literal values that a union is made of."""
    if not get_args(annotation):
        yield annotation
    for member in get_args(annotation):
        yield from _members(member)


def backend_options(settings: Iterable[str]) -> dict[str, str]:
    return dict(map(_key_and_value, settings))


def _key_and_value(setting: str) -> tuple[str, str]:
    """The value stays text: the backend's own options know its type."""
    key, equals, value = setting.partition("=")
    if not key or not equals:
        raise ConfigError(f"--backend-option: {setting!r} is not of the form KEY=VALUE")
    return key.replace("-", "_"), value
