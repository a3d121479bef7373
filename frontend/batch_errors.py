"""Names a batch's bad inputs by index, and keeps its finished outputs when it is interrupted."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol, TypeVar

from ferrule.core.errors import FerruleError, InvalidRequestError

logger = logging.getLogger(__name__)

_T = TypeVar("_T")
_R = TypeVar("_R")

_MAX_NAMED_INDICES = 10


class _Output(Protocol):
    finished: bool
    error: FerruleError | None


def map_with_error_indices(
    function: Callable[[_T], _R], batch: Sequence[_T], field: str
) -> list[_R]:
    """Maps `function` over a batch, then raises the first refusal with each refused index."""
    results, refused, first = [], [], None
    for index, item in enumerate(batch):
        try:
            results.append(function(item))
        except InvalidRequestError as error:
            if len(batch) == 1:
                raise
            first = first or error
            refused.append(index)
    if first is None:
        return results
    also = f"; also refused: {_format_indices(field, refused[1:])}" if refused[1:] else ""
    raise first.with_message(f"{first} (in {field}[{refused[0]}]{also})")


@contextmanager
def attach_outputs_on_error(
    outputs_so_far: Callable[[], Sequence[_Output]], kind: type[BaseException] = BaseException
) -> Iterator[None]:
    """Attaches the finished outputs to an exception of type `kind`, by default even Ctrl-C."""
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
    """Logs one error that names the inputs whose outputs have `error` set."""
    if failed := [index for index, output in enumerate(outputs) if output.error is not None]:
        logger.error(
            "%d of %d inputs failed, and their outputs have `error` set: %s. The first: %s",
            len(failed),
            len(outputs),
            _format_indices(field, failed),
            outputs[failed[0]].error,
        )


def _format_indices(field: str, indices: Sequence[int]) -> str:
    named, others = indices[:_MAX_NAMED_INDICES], indices[_MAX_NAMED_INDICES:]
    text = ", ".join(f"{field}[{index}]" for index in named)
    return f"{text} and {len(others)} more" if others else text
