"""Writes a benchmark's report to a file."""

from pathlib import Path

from pydantic import BaseModel

from ferrule.core.errors import ConfigError


def check_writable(path: Path, flag: str = "--json") -> None:
    """Refuses a path that cannot be written, before a long run. An existing file is not changed."""
    try:
        existed = path.exists()
        path.open("a").close()
    except OSError as error:
        raise _write_error(path, error, flag) from None
    if not existed:
        path.unlink()


def write_json(report: BaseModel, path: Path) -> None:
    try:
        path.write_text(report.model_dump_json(indent=2) + "\n", encoding="utf-8")
    except OSError as error:
        raise _write_error(path, error) from None


def _write_error(path: Path, error: OSError, flag: str = "--json") -> ConfigError:
    return ConfigError(f"{flag} {path}: {error.strerror}")
