"""A script that imports the named modules, and prints what that loaded and rebound.

The packaging checks run it in a new interpreter.
"""

import json
import sys
from importlib import import_module


def bindings() -> dict[str, object]:
    """Returns every name bound in Ferrule's loaded modules and in their classes."""
    found: dict[str, object] = {}
    for module_name, module in list(sys.modules.items()):
        if module_name.partition(".")[0] != "ferrule":
            continue
        for name, value in vars(module).items():
            found[f"{module_name}.{name}"] = value
            if isinstance(value, type) and value.__module__ == module_name:
                found |= {f"{module_name}.{name}.{key}": item for key, item in vars(value).items()}
    return found


def main(module_names: list[str]) -> None:
    for name in ("backends.sdk", "backends.runner.model_runner", "core.startup", "models"):
        import_module(f"ferrule.{name}")
    before = bindings()
    for module in map(import_module, module_names):
        if hasattr(module, "ferrule_register_backends"):
            list(module.ferrule_register_backends() or ())
    after = bindings()
    changed = [name for name, value in before.items() if after.get(name) is not value]
    print("\n" + json.dumps({"modules": list(sys.modules), "changed": changed}))


if __name__ == "__main__":
    main(sys.argv[1:])
