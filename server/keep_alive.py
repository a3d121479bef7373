"""Tells a stream when it has been silent for so long that it must show life."""

import asyncio
from collections.abc import Callable
from time import monotonic
from typing import Self


class SilenceTimer:
    """Calls `wake` once `seconds` have passed without a `reset`. With 0 seconds, it never does.

    A reset only notes the time, since setting a timer for each token would cost more than
    rendering it.
    """

    def __init__(self, seconds: float, wake: Callable[[], None]) -> None:
        self.is_too_long = False
        self._seconds = seconds
        self._wake = wake
        self._reset_at = monotonic()
        self._timer: asyncio.TimerHandle | None = None

    def __enter__(self) -> Self:
        if self._seconds:
            self._check()
        return self

    def __exit__(self, *_: object) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def reset(self) -> None:
        self.is_too_long, self._reset_at = False, monotonic()

    def _check(self) -> None:
        if (delay := self._reset_at + self._seconds - monotonic()) <= 0:
            self.is_too_long, delay = True, self._seconds
            self._wake()
        self._timer = asyncio.get_running_loop().call_later(delay, self._check)
