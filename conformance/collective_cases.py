"""The test inputs for a backend's collectives, shared by the ranks and the checks."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ferrule.backends.runner.backend import RunnerBackend
from ferrule.conformance.compare import exact_normal
from ferrule.core.config import EngineConfig, FloatType
from ferrule.core.contract.device import HostArray

_SHAPES = (1, 64), (3, 38), (130, 2050)  # libraries change their algorithm with the size


class CollectiveCase(NamedTuple):
    """The dtype and shape of one test input for the collectives."""

    dtype: FloatType
    shape: tuple[int, int]

    def __str__(self) -> str:
        return f"dtype {self.dtype}; {self.shape[0]} x {self.shape[1]}"

    def given(self, rank: int) -> HostArray:
        """Returns the input that a rank is given."""
        return exact_normal(np.random.default_rng([rank, *self.shape]), *self.shape)

    def widths(self, size: int) -> list[int]:
        """Returns how many columns each rank contributes to the all-gather."""
        return [self.shape[1] - 1 - 2 * rank for rank in range(size)]

    def path(self, config: EngineConfig, rank: int) -> Path:
        """Returns the file in which a rank saves its results."""
        return Path(config.spec.weight_files[0]).with_name(f"rank {rank}; {self}.npz")


def collective_cases(backend: RunnerBackend) -> Iterator[CollectiveCase]:
    """Yields each test shape in each dtype that the backend's activations can have."""
    configs = (
        backend.config.model_copy(update={"dtype": d}) for d in backend.capabilities().dtypes
    )
    for dtype in dict.fromkeys(type(backend)(c).precision().activations for c in configs):
        yield from (CollectiveCase(dtype, shape) for shape in _SHAPES)
