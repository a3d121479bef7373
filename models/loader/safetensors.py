"""Reads safetensors files as NumPy arrays, one tensor at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from math import isfinite
from pathlib import Path

import ml_dtypes  # noqa: F401 (teaches NumPy, and so safetensors, the name "bfloat16")
import numpy as np
from safetensors import SafetensorError, safe_open

from ferrule.core.contract.device import HostArray
from ferrule.core.contract.model import Weights
from ferrule.core.errors import ModelError

_FLOAT_TYPES = {"F64", "F32", "F16", "BF16"}


def _largest_magnitude(tensor: HostArray) -> float:
    """Returns the largest absolute value, or NaN if the tensor holds one.

    It compares bit patterns, which NumPy does fast for every type and without a copy.
    """
    signed, unsigned = (tensor.view(f"{kind}{tensor.itemsize}") for kind in "iu")
    # The highest as signed is the largest positive value, and as unsigned the largest negative.
    extremes = [bits.max(initial=0).view(tensor.dtype) for bits in (signed, unsigned)]
    return float(np.abs(np.array(extremes, np.float64)).max())


@contextmanager
def _reporting_errors(file: str) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, OSError) as error:
        raise ModelError(f"the weight file {file} cannot be read: {error}") from None


class SafetensorsWeights(Weights):
    """The tensors of a checkpoint's safetensors files, validated as they are read.

    The files are kept open but not mapped, because a mapping keeps all that it has read resident.
    """

    def __init__(
        self, files: tuple[str, ...], *, checks_values: bool = True, as_float16: bool = False
    ) -> None:
        self._checks_values, self._as_float16 = checks_values, as_float16
        self._opened: dict[str, safe_open] = {}
        self._file_of: dict[str, str] = {}
        for file in files:
            with _reporting_errors(file):
                self._opened[file] = safe_open(file, "numpy", backend="pread")
            names = self._opened[file].keys()
            for name in names:
                if (other := self._file_of.setdefault(name, file)) != file:
                    both = f"{Path(other).name} and {Path(file).name}"
                    raise ModelError(f"the tensor {name} is in both {both}")
        self._unread = set(self._file_of)

    def __contains__(self, name: str) -> bool:
        return name in self._file_of

    def read(self, name: str, *shape: int, part: tuple[slice, ...] = ()) -> HostArray:
        if name not in self._file_of:
            raise ModelError(f"the checkpoint has no tensor {name}")
        file = self._file_of[name]
        header = self._opened[file].get_slice(name)
        if header.get_dtype() not in _FLOAT_TYPES:
            raise ModelError(f"the tensor {name} has the unsupported type {header.get_dtype()}")
        if tuple(header.get_shape()) != shape:
            raise ModelError(
                f"the tensor {name} has shape {header.get_shape()}, "
                f"but config.json implies {list(shape)}"
            )
        tensor: HostArray
        with _reporting_errors(file):
            if all(range(size)[cut] == range(size) for cut, size in zip(part, shape, strict=False)):
                tensor = self._opened[file].get_tensor(name)
            else:  # without a mapping, safetensors reads all of a tensor to cut a part from it
                with safe_open(file, "numpy") as mapped:
                    tensor = mapped.get_slice(name)[part]
        if self._checks_values:
            self._check_values(name, tensor)
        self._unread.discard(name)
        return tensor

    def skip(self, pattern: str) -> None:
        self._unread = {name for name in self._unread if not fnmatchcase(name, pattern)}

    def check_all_read(self) -> None:
        if self._unread:
            first, others = min(self._unread), len(self._unread) - 1
            more = f" and {others} more" if others else ""
            raise ModelError(f"the checkpoint has a tensor that the model does not: {first}{more}")

    def _check_values(self, name: str, tensor: HostArray) -> None:
        largest, file = _largest_magnitude(tensor), Path(self._file_of[name]).name
        if not isfinite(largest):
            raise ModelError(f"the tensor {name} in {file} holds NaN or infinity")
        # A norm's vector stays in float32.
        if self._as_float16 and tensor.ndim > 1 and largest > np.finfo(np.float16).max.item():
            raise ModelError(
                f"the tensor {name} holds a magnitude of {largest:.3g}, which float16 cannot; "
                "use --dtype bfloat16 or float32"
            )
