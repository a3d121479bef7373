"""The progress bar that `LLM` shows on standard error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter

_REDRAW_SECONDS = 0.25

Advance = Callable[[int, int], None]
"""A callback that advances the bar by newly finished sequences and new units of work."""


@contextmanager
def progress_bar(title: str, num_sequences: int, unit: str, *, visible: bool) -> Iterator[Advance]:
    """Shows how many sequences have finished, and a rate in `unit` per second."""
    if not visible:
        yield lambda num_finished, num_units: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

    # It is redrawn between steps: a thread of its own would take a core from the CPU kernels.
    bar = Progress(
        title,
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        f"{{task.fields[rate]:,.1f}} {unit}/s",
        console=Console(stderr=True),
        auto_refresh=False,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    task = bar.add_task("", total=num_sequences, rate=0.0)
    started_at = drawn_at = perf_counter()
    total_finished = total_units = 0

    def draw() -> None:
        nonlocal drawn_at
        drawn_at = perf_counter()
        rate = total_units / (drawn_at - started_at)
        bar.update(task, completed=total_finished, rate=rate, refresh=True)

    def advance(num_finished: int, num_units: int) -> None:
        nonlocal total_finished, total_units
        total_finished += num_finished
        total_units += num_units
        if perf_counter() - drawn_at > _REDRAW_SECONDS:
            draw()

    with bar:
        try:
            yield advance
        finally:
            draw()
