"""Hashes the files of Python packages, so that what is cached on disk lapses with their code."""

import sys
from contextlib import suppress
from functools import cache
from hashlib import file_digest, sha256
from pathlib import Path
from uuid import uuid4

_THIS_PROCESS = uuid4().hex


def source_digest(module_name: str) -> str:
    """Hashes an imported module's whole package, since kernels seldom live in the file of their op.

    Code with no file, as in a notebook, gets a digest that no other process shares.
    """
    module = sys.modules.get(module_name)
    if folders := getattr(module, "__path__", None):
        return "".join(_digest(Path(folder)) for folder in folders)
    if (file := getattr(module, "__file__", None)) is None:
        return _THIS_PROCESS
    return _digest(Path(file).parent if getattr(module, "__package__", "") else Path(file))


@cache
def _digest(source: Path) -> str:
    digest = sha256()
    for path in sorted([source, *source.rglob("*")]):
        if "__pycache__" not in (name := path.relative_to(source)).parts:
            with suppress(OSError), path.open("rb") as file:  # a folder cannot be opened
                digest.update(bytes(name) + file_digest(file, "sha256").digest())
    return digest.hexdigest()
