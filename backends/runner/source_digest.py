"""Hashes the files of Python packages, so that what is cached on disk lapses with their code."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatch
from functools import cache
from hashlib import file_digest, sha256
from pathlib import Path
from time import time
from uuid import uuid4

from ferrule.core.plugins import IMPORTED_AT

_THIS_PROCESS = uuid4().hex
_LITTER = "__pycache__", ".*_cache", ".git", ".ipynb_checkpoints", ".DS_Store", ".*.sw?", "*~"
"""What Python, editors and other tools leave among the sources of an editable install."""


def source_digest(module_name: str) -> str:
    """Hashes an imported module's whole package, since kernels seldom live in the file of their op.

    Code with no file, as in a notebook, gets a digest that no other process shares. So does a
    package that was edited while this process ran.
    """
    module = sys.modules.get(module_name)
    if folders := getattr(module, "__path__", None):
        return "".join(_digest(Path(folder)) for folder in folders)
    if (file := getattr(module, "__file__", None)) is None:
        return _THIS_PROCESS
    return _digest(Path(file).parent if getattr(module, "__package__", "") else Path(file))


@cache
def _digest(source: Path) -> str:
    digest, is_stale = sha256(), False
    for path in sorted(_files(source)) if source.is_dir() else [source]:
        with suppress(OSError), path.open("rb") as file:  # such as a link to nothing
            digest.update(bytes(path.relative_to(source)) + file_digest(file, "sha256").digest())
            # The process may have imported the text from before the edit, and still runs that.
            is_stale |= IMPORTED_AT < path.stat().st_mtime <= time() and path.suffix == ".py"
    return digest.hexdigest() + _THIS_PROCESS * is_stale


def _files(source: Path) -> Iterator[Path]:
    for folder, folders, files in os.walk(source, followlinks=True):
        folders[:] = filter(_is_source, folders)
        yield from (Path(folder, name) for name in filter(_is_source, files))


def _is_source(name: str) -> bool:
    return not any(fnmatch(name, pattern) for pattern in _LITTER)
