"""Records when this process is inside a collective.

When one rank hangs or dies, the others hang or fail in their next collective. The engine uses this
record to tell them from the rank at fault.
"""

_NOTE = "This was raised in a collective, so another rank may be the cause."


class _CollectiveTracker:
    """A context manager to put around each call that waits for other ranks. It may be nested."""

    def __init__(self) -> None:
        self._depth = 0

    def __enter__(self) -> None:
        self._depth += 1

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        self._depth -= 1
        if error is not None and not self._depth:
            error.add_note(_NOTE)

    @property
    def is_active(self) -> bool:
        return self._depth > 0

    def raised(self, error: BaseException | None) -> bool:
        """Whether an exception, or one of its causes, came out of a collective."""
        return error is not None and (
            _NOTE in getattr(error, "__notes__", ()) or self.raised(error.__cause__)
        )


collective_tracker = _CollectiveTracker()
