"""Where a benchmark's JSON goes."""

from pathlib import Path

from pydantic import BaseModel

from ferrule.core.errors import ConfigError


def check_writable(path: Path, flag: str = "--json") -> None:
    """Before minutes of measuring, and without touching an earlier report."""
    try:
        existed = path.exists()
        path.open("a").close()
    except OSError as error:
        raise _refusal(path, error, flag) from None
    if not existed:
        path.unlink()


def write_json(report: BaseModel, path: Path) -> None:
    try:
        path.write_text(report.model_dump_json(indent=2) + "\n", encoding="utf-8")
    except OSError as error:
        raise _refusal(path, error) from None


def _refusal(path: Path, error: OSError, flag: str = "--json") -> ConfigError:
    return ConfigError(f"{flag} {path}: {error.strerror}")
