"""Describes the contract's public API as `key = value` lines. Run it to refresh the snapshot.

It reads the source, because types print differently across versions of Python and NumPy.
"""

import ast
import inspect
import re
from abc import ABC
from dataclasses import is_dataclass
from importlib import import_module
from pathlib import Path

from pydantic import BaseModel

from ferrule.backends import sdk, sdk_models, sdk_torch
from ferrule.core import hooks

SNAPSHOT = Path(__file__).with_name("contract_snapshot.txt")
LAYERS_SNAPSHOT = Path(__file__).with_name("layers_snapshot.txt")
REFRESH = "python -m tests.plugins.surface"
EXPORTS = {name: module for module in (sdk, sdk_torch) for name in module.__all__}
HOOKS = {name: hooks for name in vars(hooks) if name.startswith("ferrule_")}
STABLE_MEMBERS = {
    "Block": "name mixer_norm mixer mlp_norm mlp build load __call__",
    "Builder": "spec ops settings all_reduce add_cache add_table add_input",
    "DecoderBlock": "kind extras attention all_reduce __init__ pack __call__",
    "DecoderBlockSpec": "norm qkv attention out mlp extras",
    "DecoderBlockWeights": "norms qk_norms qkv out mlp",
    "EmbeddingScale": "scale",
    "FeedForward": "__call__",
    "ForwardContext": "kv metas tables inputs",
    "GatedMLP": "up_names",
    "InputLayer": "__call__",
    "KVCache": "bytes_per_block allocate prepare",
    "LMHead": "hidden_size tied scale softcap names",
    "Layer": "build load",
    "LinearWeights": "weights biases",
    "LlamaForCausalLM": "prefixes unused_tensors make_block make_attention make_rope make_mlp "
    "make_norm make_input_layer make_final_norm make_head",
    "MLP": "hidden_size intermediate_size activation bias up_names down_name",
    "Mixer": "tensor_parallel_sizes __call__",
    "Norm": "name size eps read add __call__",
    "RotaryEmbedding": "build table",
    "SelfAttention": "hidden_size num_heads num_kv_heads head_size rope scale window softcap "
    "qkv_bias out_bias qk_norms qkv_names out_name",
    "Shard": "start stop total size whole for_rank",
    "WeightReader": "read read_linear under",
}
"""What `sdk_models` promises. A layer's new member is not stable until it is listed here."""


def layers_surface():
    """Describes `sdk_models`, whose classes have members that are not stable."""
    facts = surface(dict.fromkeys(sdk_models.__all__, sdk_models), others=EXPORTS)

    def is_stable(key):
        match = re.match(r"(\w+)\.(\w+)", key)
        return not match or match[2] in STABLE_MEMBERS.get(match[1], "").split()

    return {key: value for key, value in facts.items() if is_stable(key)}


def surface(names=EXPORTS | HOOKS, others=()):
    facts = {}
    for name, module in names.items():
        value = getattr(module, name)
        facts[name] = f"in {module.__name__}"
        if inspect.isclass(value):
            facts |= _of_class(name, value, {*names, *others})
        elif inspect.isfunction(value):
            # pluggy passes a hook only the arguments that it asks for.
            facts |= _of_function(name, _parse(value), demands=None if name in HOOKS else "call")
        else:
            facts |= _typed(f"{name} value", _assigned(name, module))
    return facts


def breaks(before, after):
    """Returns the changes that would break a plugin written against `before`."""
    found = []
    for key, old in before.items():
        new = after.get(key)
        if new is None:
            found.append(f"{key} is gone")
        elif key.endswith(" demands"):
            found += [f"{key} {name}" for name in new.split() if name not in ["-", *old.split()]]
        elif new != old:
            found.append(f"{key} was `{old}` and is `{new}`")
    return found


def members(cls, exported):
    """Returns the AST nodes of a class's public members, and those of its unexported bases."""
    found = {}
    for owner in reversed(cls.__mro__):
        hidden = owner.__module__.startswith("ferrule.") and owner.__name__ not in exported
        if owner is cls or (hidden and owner.__name__ != "Validated"):
            found |= {_name_of(node): node for node in _parse(owner).body}
    return {
        name: node
        for name, node in found.items()
        if name in ("__init__", "__call__") or not name.startswith(("_", "model_config"))
    }


def read_snapshot(path=SNAPSHOT):
    return dict(line.split(" = ", 1) for line in path.read_text().splitlines())


def _of_class(name, cls, exported):
    bases = [base.__name__ for base in cls.__mro__[1:]]
    facts = {f"{name} extends {base}": "yes" for base in bases if base in exported}
    demands, order = sorted(getattr(cls, "__abstractmethods__", ())), []
    if issubclass(cls, BaseModel):
        demands += [field for field, info in cls.model_fields.items() if info.is_required()]
    elif is_dataclass(cls) or issubclass(cls, tuple):
        parameters = inspect.signature(cls).parameters.values()
        demands += [each.name for each in parameters if each.default is each.empty]
        order = [each.name for each in parameters if each.kind is not each.KEYWORD_ONLY]
    facts |= {f"{name}.{field} position": str(at) for at, field in enumerate(order)}

    for member, node in members(cls, exported).items():
        key = f"{name}.{member}"
        if isinstance(node, ast.FunctionDef):
            overridden = issubclass(cls, ABC)
            facts |= _of_function(key, node, demands="override" if overridden else "call")
            continue
        if isinstance(node, ast.AnnAssign):
            facts |= _typed(key, node.annotation)
            if node.value is None and "ClassVar" in facts[key]:
                demands.append(member)
        if (default := _default(node.value)) is not None:
            facts[f"{key} default"] = ast.unparse(default)
    return facts | {f"{name} demands": " ".join(demands) or "-"}


def _of_function(key, node, demands):
    """Describes a function. Callers must pass what has no default; overrides must accept all."""
    marks = {ast.unparse(mark).removeprefix("cached_") for mark in node.decorator_list}
    facts = {f"{key}()": " ".join(marks & {"classmethod", "property", "staticmethod"}) or "def"}
    facts |= _typed(f"{key}() returns", node.returns)
    listed = node.args
    positional = [*listed.posonlyargs, *listed.args]
    defaults = [None] * (len(positional) - len(listed.defaults)) + listed.defaults
    parameters = [
        *zip(positional, defaults, range(len(positional)), strict=True),
        *((*pair, None) for pair in zip(listed.kwonlyargs, listed.kw_defaults, strict=True)),
        *((each, None, at) for each, at in [(listed.vararg, "*"), (listed.kwarg, "**")] if each),
    ]
    demanded = []
    for parameter, default, position in parameters:
        if (name := parameter.arg) in ("self", "cls"):
            continue
        facts |= _typed(f"{key}({name})", parameter.annotation)
        if position is not None and demands:
            facts[f"{key}({name}) position"] = str(position)
        if default is not None:
            facts[f"{key}({name}) default"] = ast.unparse(default)
        if default is None or demands == "override":
            demanded.append(name)
    return facts | ({f"{key}() demands": " ".join(demanded) or "-"} if demands else {})


def _typed(key, annotation):
    """Describes an annotation. Each `Literal` value gets a line, so that more can be added."""
    facts = {}
    for node in ast.walk(annotation or ast.Pass()):
        if isinstance(node, ast.Subscript) and ast.unparse(node.value) == "Literal":
            for value in getattr(node.slice, "elts", [node.slice]):
                facts[f"{key} allows {ast.unparse(value)}"] = "yes"
            node.slice = ast.Constant(...)
    return {key: ast.unparse(annotation) if annotation else "-"} | facts


def _default(value):
    if isinstance(value, ast.Call) and ast.unparse(value.func).lower() == "field":
        return next((each.value for each in value.keywords if each.arg.startswith("default")), None)
    return value


def _assigned(name, module):
    for node in _parse_module(module):
        if _name_of(node) == name:
            return node.value
        if isinstance(node, ast.ImportFrom) and name in (alias.name for alias in node.names):
            return _assigned(name, import_module(node.module))
    raise LookupError(name)


def _name_of(node):
    match node:
        case ast.FunctionDef(name) | ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)):
            return name
    return "_"


def _parse(value):
    body = _parse_module(inspect.getmodule(value))
    return next(node for node in body if getattr(node, "name", None) == value.__name__)


def _parse_module(module):
    return ast.parse(inspect.getsource(module)).body


if __name__ == "__main__":
    for path, current in (SNAPSHOT, surface()), (LAYERS_SNAPSHOT, layers_surface()):
        for line in breaks(read_snapshot(path), current):
            print(f"breaking: {line}")
        path.write_text("".join(f"{key} = {value}\n" for key, value in current.items()))
