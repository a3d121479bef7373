"""Writes the files that flags such as `--json` name. A path is None if its flag was not given."""

from pathlib import Path

from ferrule.core.errors import ConfigError


def check_writable(flag: str, path: Path | None) -> None:
    """Refuses a path that cannot be written, before a long run. An existing file is not changed."""
    if path is None:
        return
    try:
        if not path.parent.is_dir():
            raise ConfigError(f"{flag}: there is no folder {str(path.parent)!r}")
        existed = path.exists()
        path.open("a").close()
    except OSError as error:
        raise ConfigError(f"{flag} {path}: {error.strerror}") from None
    if not existed:
        path.unlink()


def write_report(flag: str, path: Path | None, text: str) -> None:
    try:
        if path is not None:
            path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise ConfigError(f"{flag} {path}: {error.strerror}") from None
