"""Keeps a batch's finished outputs when some of it fails, or when it is interrupted."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

from ferrule.core.errors import FerruleError
from ferrule.inputs import indices

logger = logging.getLogger(__name__)


class _Output(Protocol):
    finished: bool
    error: FerruleError | None


@contextmanager
def keeping_outputs(
    outputs_so_far: Callable[[], Sequence[_Output]], kind: type[BaseException] = BaseException
) -> Iterator[None]:
    """An exception of that kind, by default even Ctrl-C, gets the attribute `outputs`."""
    try:
        yield
    except kind as error:
        outputs = vars(error)["outputs"] = outputs_so_far()
        if done := sum(output.finished and output.error is None for output in outputs):
            error.add_note(
                f"{done} of {len(outputs)} inputs had finished. They are in this exception's "
                "`outputs`, which a console keeps as sys.last_value.outputs."
            )
        raise


def log_failures(outputs: Sequence[_Output], field: str) -> None:
    if failed := [index for index, output in enumerate(outputs) if output.error is not None]:
        logger.error(
            "%d of %d inputs failed, and their outputs have `error` set: %s. The first: %s",
            len(failed),
            len(outputs),
            indices(field, failed),
            outputs[failed[0]].error,
        )
