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
    write_bytes_atomically(path, text.encode())


def write_bytes_atomically(path: Path, data: bytes, mode: int = 0o666) -> None:
    """Writes a file as `write_atomically` does, with the permissions `mode` less the umask."""
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f".{uuid4()}.tmp")
    try:
        unfinished.touch(mode)
        unfinished.write_bytes(data)
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
