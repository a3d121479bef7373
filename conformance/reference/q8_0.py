"""The decoder in llama.cpp's Q8_0 scheme, the yardstick for 8-bit weights."""

import numpy as np

from ferrule.conformance.reference import ops
from ferrule.conformance.reference.decoder import ReferenceDecoder
from ferrule.core.contract.device import HostArray

_GROUP = 32


def _rounded(x: HostArray) -> HostArray:
    """The scales stay exact. Q8_0's own are float16, and fail outside that range."""
    groups = ops.wide(x).reshape(len(x), -1, _GROUP)
    scales = abs(groups).max(-1, keepdims=True) / 127
    whole = np.divide(groups, scales, np.zeros_like(groups), where=scales > 0).round()
    result: HostArray = (whole * scales).reshape(x.shape)
    return result


class Q8Decoder(ReferenceDecoder):
    """Rounds both sides of each product. For models with no bias and widths that 32 divides."""

    def linear(self, module: str, x: HostArray, *, transposed: bool = False) -> HostArray:
        assert not transposed
        return ops.linear(_rounded(x), _rounded(self.read(module)))
