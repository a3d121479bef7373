"""Reads the weights of GGUF files, a few rows at a time."""

from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from ferrule.core.contract.device import HostArray, numpy_type
from ferrule.core.contract.quantized import QuantizedMatrix
from ferrule.core.errors import ModelError
from ferrule.core.weight_format import WeightFormat
from ferrule.models.loader.checks import check_floats, refuse_unread
from ferrule.models.loader.gguf.blocks import BLOCK_TYPES, Arrays
from ferrule.models.loader.gguf.header import StoredTensor, read_headers
from ferrule.models.loader.gguf.tensors import Tensor, named_tensors
from ferrule.models.loader.quantized import QuantizedWeights

FLOAT_TYPES = {Type.F64: "float64", Type.F32: "float32", Type.F16: "float16", Type.BF16: "bfloat16"}
_CHUNK_VALUES = 2**19
"""The values that are decoded at a time, which keeps the temporaries in the cache."""


class GGUFWeights(QuantizedWeights):
    """The tensors of a GGUF file or of a split set, under transformers' names."""

    def __init__(
        self, files: Sequence[str], *, checks_values: bool = True, as_float16: bool = False
    ) -> None:
        self._tensors = named_tensors(read_headers(files))
        self._unread, self._as_float16 = set(self._tensors), as_float16
        formats = {name: tensor.format for name, tensor in self._tensors.items()}
        super().__init__(formats, checks_values)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def skip(self, pattern: str) -> None:
        self._unread -= {name for name in self._unread if fnmatchcase(name, pattern)}

    def check_all_read(self) -> None:
        refuse_unread({self._tensors[name].stored.name for name in self._unread})

    def _read_floats(self, name: str, shape: tuple[int, ...], part: tuple[slice, ...]) -> HostArray:
        part = (*part, *[slice(None)] * (len(shape) - len(part)))
        is_conv1d = name in self and self._tensors[name].is_conv1d
        if is_conv1d:
            shape, part = shape[::-1], part[::-1]
        tensor = self._take(name, shape)
        stored, file = tensor.stored, Path(tensor.stored.span.path).name
        if len(shape) == 1:
            vector = read_floats(stored)
            if self._checks_values and stored.name.endswith("norm.weight") and not vector.any():
                raise ModelError(
                    f"the tensor {stored.name} in {file} is all zeros, as in an unfinished download"
                )
            floats = vector[tensor.stored_indices(part[0])]
        else:
            floats = _by_chunks(
                tensor, part[0], lambda rows: {"floats": _to_floats(rows, stored)[:, part[1]]}
            )["floats"]
        if stored.type not in FLOAT_TYPES:
            block_size, block_bytes = gguf.GGML_QUANT_SIZES[stored.type]
            self.dequantized_values[stored.type.name] += floats.size
            self.dequantized_bytes += floats.size * block_bytes // block_size
        if self._checks_values:
            check_floats(stored.name, file, floats, self._as_float16)
        if tensor.holds_plus_one:
            return floats.astype(np.float32) - 1
        return floats.T if is_conv1d else floats

    def _decode(
        self, name: str, format: WeightFormat, shape: tuple[int, ...], part: tuple[slice, ...]
    ) -> QuantizedMatrix:
        tensor, (rows, columns) = self._take(name, shape), part
        decode = BLOCK_TYPES[tensor.stored.type].decode
        block_size, block_bytes = gguf.GGML_QUANT_SIZES[tensor.stored.type]
        start, stop = (edge // block_size * block_bytes for edge in (columns.start, columns.stop))

        def decode_rows(data: HostArray) -> Arrays:
            arrays = decode(data[:, start:stop].reshape(-1, block_bytes))
            return {key: array.reshape(len(data), -1) for key, array in arrays.items()}

        arrays: dict[str, Any] = _by_chunks(tensor, rows, decode_rows)
        return QuantizedMatrix(format=format, **arrays)

    def _take(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """Returns a tensor that must have this shape, and marks it as read."""
        if name not in self:
            raise ModelError(f"the GGUF file has no tensor for {name}")
        tensor = self._tensors[name]
        if tensor.shape != shape:
            raise ModelError(
                f"the tensor {tensor.stored.name} has shape {list(tensor.shape)}, but the GGUF "
                f"file's metadata implies {list(shape)}"
            )
        self._unread.discard(name)
        return tensor


def read_floats(stored: StoredTensor) -> HostArray:
    """Reads the whole of a small tensor, flattened."""
    return _to_floats(stored.read_rows(), stored).ravel()


@cache
def is_readable(type: Type) -> bool:
    """Whether tensors of a type can be turned into floats."""
    try:
        if type not in FLOAT_TYPES:
            gguf.dequantize(np.zeros(gguf.GGML_QUANT_SIZES[type][1], np.uint8), type)
    except NotImplementedError:
        return False
    return True


def _to_floats(rows: HostArray, stored: StoredTensor) -> HostArray:
    if stored.type in FLOAT_TYPES:
        return rows.view(numpy_type(FLOAT_TYPES[stored.type]))
    with np.errstate(all="ignore"):  # a NaN scale is reported with its tensor's name
        return gguf.dequantize(rows, stored.type)


def _by_chunks(tensor: Tensor, cut: slice, decode: Callable[[HostArray], Arrays]) -> Arrays:
    """Reads some rows of a matrix, and joins what `decode` makes of each `[rows, bytes]` chunk."""
    indices, step = tensor.stored_indices(cut), max(1, _CHUNK_VALUES // tensor.shape[1])
    joined: Arrays = {}
    for first in range(0, len(indices), step):
        wanted = indices[first : first + step]
        data = tensor.stored.read_rows(int(wanted.min()), int(wanted.max()) + 1)
        for key, array in decode(data[wanted - wanted.min()] if tensor.head_size else data).items():
            if key not in joined:
                joined[key] = np.empty((len(indices), array.shape[1]), array.dtype)
            joined[key][first : first + step] = array
    return joined
