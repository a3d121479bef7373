"""Warmup tasks: named functions that run in order after the KV cache is allocated."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from ferrule.core.contract.backend import Settings
from ferrule.core.contract.device import Device

CAPTURE_ORDER = 100
"""The order at which graphs are captured. A task with a lower order runs its steps eagerly.

With no `eager_fallback`, the graphs are instead captured as soon as such a task runs requests.
"""


class WarmupContext(Protocol):
    """What a warmup task is given: the device, the settings, and a way to run dummy requests."""

    @property
    def device(self) -> Device[Any]: ...

    @property
    def settings(self) -> Settings: ...

    def run_requests(self, prompt_lengths: Sequence[int], num_tokens: int = 2) -> None:
        """Generates from dummy prompts with every sampling feature on, and waits for the end.

        The steps obey the step limits, and prompts are cut to what the KV cache holds.
        """


@dataclass(frozen=True, slots=True)
class WarmupTask:
    """A function that runs once at start-up, before serving. Its name appears in errors."""

    name: str
    run: Callable[[WarmupContext], None]
    order: int = CAPTURE_ORDER + 100
    """The task's place in warmup. Tasks run from the lowest to the highest, and then by name."""
