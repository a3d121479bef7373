"""Reads the YAML file of `ferrule serve --config`. No error quotes it, since it may hold a key."""

import argparse
import json
from pathlib import Path

import yaml

from ferrule.core.errors import ConfigError

BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def is_switch(action: argparse.Action) -> bool:
    return action.nargs in (0, "?")


def read_config_file(path: str) -> list[tuple[str, yaml.Node]]:
    """Returns each key with its YAML node. Once loaded, the revision 0123 would be 83."""
    try:
        # Given bytes, PyYAML takes the encoding from the BOM.
        root = yaml.compose(Path(path).read_bytes(), yaml.SafeLoader)
    except OSError as error:
        raise ConfigError(str(error.strerror)) from None
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        line = f" at line {mark.line + 1}" if mark else ""
        raise ConfigError(f"it is not valid YAML{line}") from None
    if root is not None and not isinstance(root, yaml.MappingNode):
        raise ConfigError("it must hold lines of the form `flag: value`")
    return [] if root is None else [(str(key.value), node) for key, node in root.value]


def yaml_to_value(node: yaml.Node, flag: str, action: argparse.Action, is_own: bool) -> object:
    """Converts a node to what argparse would have stored for the flag. An empty one gives None."""
    if is_switch(action):
        if (is_on := BOOLEANS.get(str(node.value).lower())) is None:
            raise ConfigError(f"{flag}: it must be true or false")
        return is_on != flag.startswith("--no-")
    if node.tag.endswith(":null") or (isinstance(node, yaml.SequenceNode) and not node.value):
        if action.dest == "api_key":  # as a template leaves it when its variable is unset
            raise ConfigError(f"{flag}: it is empty")
        return None
    if isinstance(node, yaml.ScalarNode):
        return [node.value] if action.nargs else node.value
    if isinstance(node, yaml.MappingNode) and action.dest == "backend_options":
        return [f"{key.value}={value.value}" for key, value in node.value]
    if not action.nargs and (isinstance(node, yaml.MappingNode) or not is_own):
        try:
            return json.dumps(yaml.safe_load(yaml.serialize(node)))
        except (yaml.YAMLError, TypeError, ValueError):
            raise ConfigError(f"{flag}: it cannot be written as JSON") from None
    if action.nargs and all(isinstance(item, yaml.ScalarNode) for item in node.value):
        return [item.value for item in node.value]
    raise ConfigError(f"{flag}: it takes {'a list' if action.nargs else 'one value'}")
