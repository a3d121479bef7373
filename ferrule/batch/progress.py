"""Counts a batch's lines as they end, and shows the progress and the summary."""

import asyncio
import logging
import sys
import time
from dataclasses import dataclass, field

from ferrule.batch.request_line import LineError
from ferrule.frontend.progress_bar import progress_bar

logger = logging.getLogger(__name__)

_REDRAW_SECONDS = 0.3
_LOG_SECONDS = 30
_MAX_FAILURES_SHOWN = 5


@dataclass(slots=True)
class Progress:
    """The counts of one run. `num_pending` of the `num_lines` had no result when it began."""

    num_lines: int
    num_pending: int
    num_succeeded: int = 0
    num_failed: int = 0
    _first_failures: list[tuple[int, str]] = field(default_factory=list)
    _started_at: float = field(default_factory=time.monotonic)

    @property
    def num_ended(self) -> int:
        return self.num_succeeded + self.num_failed

    def count(self, number: int, error: LineError | None) -> None:
        if error is None:
            self.num_succeeded += 1
            return
        self.num_failed += 1
        failures = [*self._first_failures, (number, error.message)]
        self._first_failures = sorted(failures)[:_MAX_FAILURES_SHOWN]

    async def show(self) -> None:
        """Until it is cancelled, draws a bar on a terminal, and otherwise logs now and then."""
        is_terminal, num_shown = sys.stderr.isatty(), 0
        with progress_bar("Running", self.num_pending, "lines", visible=is_terminal) as advance:
            while True:
                try:
                    await asyncio.sleep(_REDRAW_SECONDS if is_terminal else _LOG_SECONDS)
                finally:
                    advance(self.num_ended - num_shown, self.num_ended - num_shown)
                    num_shown = self.num_ended
                if not is_terminal:
                    logger.info("%s", self._describe())

    def log_summary(self) -> None:
        for number, message in self._first_failures:
            logger.warning("line %d: %.300s", number, message)
        if (num_hidden := self.num_failed - len(self._first_failures)) > 0:
            logger.warning("the output has the errors of %s more", f"{num_hidden:,}")
        logger.info("%s", self._describe())

    def _describe(self) -> str:
        counts = [f"{self.num_succeeded:,} succeeded", f"{self.num_failed:,} failed"]
        if num_earlier := self.num_lines - self.num_pending:
            counts.append(f"{num_earlier:,} done earlier")
        if num_left := self.num_pending - self.num_ended:
            counts.append(f"{num_left:,} left")
        seconds = time.monotonic() - self._started_at
        return f"of {self.num_lines:,} lines, {', '.join(counts)} ({seconds:,.1f} s)"
