"""The error that stops a batch because of one of its files."""

from collections.abc import Iterator
from contextlib import contextmanager

from ferrule.core.errors import FerruleError


class BatchFileError(FerruleError):
    """A batch's input or output file cannot be used."""


@contextmanager
def os_errors_as(subject: str) -> Iterator[None]:
    """Converts an `OSError` to a `BatchFileError` whose message starts with `subject`."""
    try:
        yield
    except OSError as error:
        raise BatchFileError(f"{subject}: {error.strerror or error}") from None
