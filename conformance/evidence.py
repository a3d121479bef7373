"""What a failed comparison leaves behind, and what can be read from it."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ferrule.core.contract.device import HostArray

NORMS = "rms_norm", "add_rms_norm", "layer_norm", "add_layer_norm"
ACTIVATIONS = "activate", "gated_activation"
ATTENTIONS = "attention", "packed_attention", "latent_attention"
MLPS = "mlp", "gated_mlp", "routed_experts", "experts"

_SAMPLE_VALUES = 2**16


class Finding(NamedTuple):
    """A pattern in the errors, and what usually causes it."""

    observation: str
    cause: str | None
    is_specific: bool = True
    """If false, many faults look like this, so the check's usual suspects are given too."""


@dataclass(slots=True)
class Circumstances:
    """Where in a sweep a comparison failed."""

    kind: str = ""
    case: str = ""
    head_size: int | None = None
    window: int | None = None
    block_size: int | None = None
    activations: str = ""
    passed_dtypes: list[str] = field(default_factory=list)
    """The dtypes in which the same case passed."""
    passed_cases: list[str] = field(default_factory=list)
    """The cases that passed in the dtype that failed."""
    changed: str | None = None
    """The cause that the case points to, because it changes one thing about a call that passed."""


class Sample(NamedTuple):
    """Some rows of a comparison, in float64."""

    rows: HostArray
    actual: HostArray
    expected: HostArray
    allowed: HostArray
    wrong: HostArray

    def fits(self, prediction: HostArray | float, where: HostArray | None = None) -> bool:
        """Whether a prediction explains the values, by default the wrong ones."""
        where = self.wrong if where is None else where
        with np.errstate(invalid="ignore"):
            # The tolerance follows the values, which a fault may have made much larger.
            is_near = abs(self.actual - prediction) <= self.allowed * self.gain
        return bool(where.any() and is_near[where].mean() >= 0.98)

    @property
    def gain(self) -> HostArray:
        sizes = (
            np.linalg.norm(each, axis=1, keepdims=True) for each in (self.actual, self.expected)
        )
        ratio: HostArray = next(sizes) / np.maximum(next(sizes), 1e-300)
        return np.where(np.isfinite(ratio) & (ratio < 1e30), np.maximum(ratio, 1), 1)


class Evidence:
    """The arrays of a failed comparison, as `[rows, columns]`."""

    def __init__(
        self, actual: HostArray, expected: HostArray, wrong: HostArray, tolerance: float
    ) -> None:
        shape = -1, actual.shape[-1] if actual.ndim else 1
        self.actual, self.expected, self.wrong = (
            x.reshape(shape) for x in (actual, expected, wrong)
        )
        self.tolerance = tolerance
        self.circumstances = Circumstances()

    @property
    def kind(self) -> str:
        return self.circumstances.kind

    @cached_property
    def wrong_rows(self) -> HostArray:
        return np.flatnonzero(self.wrong.any(1))

    @cached_property
    def wrong_columns(self) -> HostArray:
        return np.flatnonzero(self.wrong.any(0))

    def cropped(self) -> Evidence:
        """Returns the same comparison, or a run of its columns if the rows are very long."""
        if self.wrong.shape[1] <= _SAMPLE_VALUES:
            return self
        part = slice(self.wrong_columns[0], self.wrong_columns[0] + _SAMPLE_VALUES)
        arrays = self.actual[:, part], self.expected[:, part], self.wrong[:, part]
        cropped = Evidence(*arrays, self.tolerance)
        cropped.circumstances = self.circumstances
        return cropped

    @cached_property
    def sample(self) -> Sample:
        """Evenly spaced rows that have errors, few enough to analyse at once."""
        count = min(len(self.wrong_rows), max(4, _SAMPLE_VALUES // self.wrong.shape[1]))
        rows = self.wrong_rows[np.linspace(0, len(self.wrong_rows) - 1, count).astype(int)]
        actual, expected = (x[rows].astype(np.float64) for x in (self.actual, self.expected))
        allowed = self.tolerance * scale_of(expected)
        return Sample(rows, actual, expected, allowed, self.wrong[rows])


def scale_of(expected: HostArray) -> HostArray:
    """Returns what each value's error is measured against: itself plus its row's RMS."""
    finite = np.where(np.isfinite(expected), expected, 0)
    scale: HostArray = abs(finite) + np.sqrt(np.mean(finite**2, -1, keepdims=True))
    return scale
