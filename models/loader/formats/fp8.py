"""FP8 checkpoints: E4M3 weights, times a scale for each tensor, output channel or block."""

from collections.abc import Mapping
from typing import Any

from ferrule.core.contract.checkpoint_format import CheckpointFormat, StoredTensors
from ferrule.core.contract.quantized import QuantizedMatrix
from ferrule.core.errors import ModelError
from ferrule.core.weight_format import WeightFormat
from ferrule.models.loader.formats.codes import Part, Shape, matrix_shape, read_bytes
from ferrule.models.loader.formats.scales import (
    ACTIVATION_SCALES,
    BY_CHANNEL,
    BY_TENSOR,
    Block,
    has_grid,
    parse_block,
    read_scales,
    scale_type,
)


class Fp8Format(CheckpointFormat):
    """`weight` times `weight_scale` or `weight_scale_inv`, which despite its name multiplies."""

    name = "fp8"
    unused_tensors = ACTIVATION_SCALES

    def __init__(self, config: Mapping[str, Any]) -> None:
        for key, supported in ("fmt", "e4m3"), ("expert_dtype", "fp8"):
            value = str(config.get(key) or supported)
            if not value.lower().removeprefix("float8_").startswith(supported):
                raise ModelError(f"fp8 with the {key} {value!r} is not supported")
        block = config.get("weight_block_size")
        self._block = parse_block(block) if block else None
        scheme = str(config.get("activation_scheme", "dynamic")).lower()
        self._fp8_inputs = scheme in ("dynamic", "static")
        group_size = self._block[1] if self._block else None
        self.typical = WeightFormat(
            values="fp8", group_size=group_size, fp8_inputs=self._fp8_inputs
        )

    def find(self, tensors: StoredTensors) -> dict[str, WeightFormat]:
        names = (name for name in tensors.names() if _is_fp8_matrix(tensors, name))
        return {name: self.format_of(tensors, name) for name in names}

    def format_of(self, tensors: StoredTensors, name: str) -> WeightFormat:
        """Returns the format of one FP8 matrix."""
        scales, block = self._scales(tensors, name, matrix_shape(tensors, name, "float8_e4m3fn"))
        return WeightFormat(
            values="fp8",
            group_size=block[1],
            scale_type=scale_type(tensors, scales),
            fp8_inputs=self._fp8_inputs,
        )

    def read(
        self, tensors: StoredTensors, name: str, format: WeightFormat, shape: Shape, part: Part
    ) -> QuantizedMatrix:
        values = read_bytes(tensors, name, shape, part)
        scales, block = self._scales(tensors, name, shape)
        return QuantizedMatrix(
            format=format, values=values, scales=read_scales(tensors, scales, shape, part, block)
        )

    def _scales(self, tensors: StoredTensors, name: str, shape: Shape) -> tuple[str, Block]:
        """Returns the name of a matrix's scales, and what each covers."""
        choices = f"{name}_scale_inv", f"{name}_scale"
        scales = next((each for each in choices if each in tensors.names()), None)
        if scales is None:
            raise ModelError(f"the FP8 tensor {name} has no scales: there is no {choices[1]}[_inv]")
        # Only the tensors tell the last two apart, and an embedding may differ from the blocks.
        for block in filter(None, (self._block, BY_TENSOR, BY_CHANNEL)):
            if has_grid(tensors, scales, shape, block):
                return scales, block
        wanted = f"weight_block_size {list(self._block)}" if self._block else "no weight_block_size"
        raise ModelError(
            f"the scales {scales} have shape {list(tensors.info(scales).shape)}, which does not "
            f"fit a matrix of {list(shape)} with {wanted}"
        )


class FbgemmFp8Format(Fp8Format):
    """Meta's name for FP8 by channel. Its bound on the inputs' scales is not applied."""

    name = "fbgemm_fp8"


def _is_fp8_matrix(tensors: StoredTensors, name: str) -> bool:
    is_scale = name.endswith(("_scale", "_scale_inv"))
    return not is_scale and tensors.info(name).dtype.startswith("float8")
