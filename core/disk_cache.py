"""The on-disk cache: files that Ferrule keeps between runs, and rebuilds if deleted."""

import os
from pathlib import Path
from uuid import uuid4


def cache_folder() -> Path:
    if chosen := os.environ.get("FERRULE_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "ferrule")


def write_atomically(path: Path, text: str) -> None:
    """Writes a text file so that other processes see the old or the new one, never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f".{uuid4()}.tmp")
    try:
        unfinished.write_text(text, "utf-8")
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
