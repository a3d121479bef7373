"""The progress bar of `LLM`."""

from time import perf_counter
from typing import TYPE_CHECKING, Self

from ferrule.frontend.delta import Delta

if TYPE_CHECKING:
    from rich.progress import Progress

_REDRAWS_PER_SECOND = 4


class ProgressBar:
    """Counts finished sequences and their tokens, on standard error."""

    def __init__(self, num_sequences: int, *, visible: bool, pools: bool = False) -> None:
        self._bar = _new_bar(num_sequences, pools) if visible else None
        self._pools = pools
        self._num_finished = self._num_tokens = 0
        self._began = self._drawn = perf_counter()

    def __enter__(self) -> Self:
        if self._bar is not None:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._draw(self._bar)
            self._bar.stop()

    def count(self, delta: Delta) -> None:
        self._num_tokens += len(delta.token_ids)
        self._num_finished += delta.finish_reason is not None
        if self._bar is not None and perf_counter() - self._drawn > 1 / _REDRAWS_PER_SECOND:
            self._draw(self._bar)

    def _draw(self, bar: "Progress") -> None:
        self._drawn = perf_counter()
        rate = (self._num_finished if self._pools else self._num_tokens) / (
            self._drawn - self._began
        )
        bar.update(bar.task_ids[0], completed=self._num_finished, rate=rate, refresh=True)


def _new_bar(num_sequences: int, pools: bool) -> "Progress":
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

    # Redrawn between steps: a thread of its own would take a core from the CPU kernels.
    bar = Progress(
        "Pooling" if pools else "Generating",
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        "{task.fields[rate]:,.1f} " + ("inputs/s" if pools else "output tokens/s"),
        console=Console(stderr=True),
        auto_refresh=False,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    bar.add_task("", total=num_sequences, rate=0.0)
    return bar
