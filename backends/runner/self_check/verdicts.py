"""The self-check's cache: a file for each verdict, named by a hash of all that it depends on."""

from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from ferrule.backends.runner.source_digest import source_digest
from ferrule.core.disk_cache import write_atomically


class Verdict(BaseModel):
    """The stored result of the self-check for one op, or for the graphs."""

    version: Literal[1]
    subject: str
    """A description of what was tried, for a person who opens the file."""
    failure: str | None


def verdict_path(folder: Path, subject: str, *classes: type) -> Path:
    """Returns the file for a verdict, which changes with the source of `classes` or their bases."""
    modules = {
        base.__module__
        for each in classes
        for base in each.__mro__
        # Any other library is too large to read, and its version is in the device's fingerprint.
        if _top_level(base) in ("ferrule", _top_level(each))
    }
    sources = sorted(set(map(source_digest, [__name__, *modules])))
    return folder / f"{sha256(repr((subject, sources)).encode()).hexdigest()[:32]}.json"


def read_verdict(path: Path) -> Verdict | None:
    """Reads a verdict, or returns None if its file is missing or damaged."""
    with suppress(OSError, ValidationError):
        return Verdict.model_validate_json(path.read_bytes())
    return None


def write_verdict(path: Path, subject: str, failure: str | None) -> bool:
    """Stores a verdict, and returns whether it could."""
    try:
        write_atomically(
            path, Verdict(version=1, subject=subject, failure=failure).model_dump_json()
        )
    except OSError:
        return False
    return True


def _top_level(kind: type) -> str:
    return kind.__module__.partition(".")[0]
