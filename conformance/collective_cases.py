"""The test inputs for a backend's collectives, shared by the ranks and the checks."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ferrule.conformance.compare import exact_normal
from ferrule.core.config import EngineConfig, FloatType
from ferrule.core.contract.device import HostArray


class CollectiveCase(NamedTuple):
    """The dtype and shape of one test input for the collectives."""

    dtype: FloatType
    shape: tuple[int, int]

    def __str__(self) -> str:
        return f"dtype {self.dtype}; {self.shape[0]} x {self.shape[1]}"

    def given(self, rank: int) -> HostArray:
        """Returns the input that a rank is given."""
        rng = np.random.default_rng([rank, *self.shape])
        if self.dtype == "float32":  # with all bits in use, so that the order of a sum shows
            return rng.standard_normal(self.shape, np.float32)
        return exact_normal(rng, *self.shape)

    def widths(self, size: int) -> list[int]:
        """Returns how many columns each rank contributes to the all-gather."""
        return [self.shape[1] - 1 - 2 * rank for rank in range(size)]

    def path(self, config: EngineConfig, rank: int) -> Path:
        """Returns the file in which a rank saves its results."""
        return _folder(config) / f"rank {rank}; {self}.npz"


def _folder(config: EngineConfig) -> Path:
    """Returns the suite's temporary folder, which a rank knows only by its checkpoint."""
    return Path(config.spec.weight_files[0]).parent


def write_cases(config: EngineConfig, cases: list[CollectiveCase]) -> None:
    (_folder(config) / "collective cases.json").write_text(json.dumps(cases))


def read_cases(config: EngineConfig) -> list[CollectiveCase]:
    listed = json.loads((_folder(config) / "collective cases.json").read_text())
    return [CollectiveCase(dtype, (rows, width)) for dtype, (rows, width) in listed]
