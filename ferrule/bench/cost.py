"""The least arithmetic and memory traffic that a workload needs."""

from typing import NamedTuple

from ferrule.bench.workloads import Workload
from ferrule.core.contract.device import Precision
from ferrule.models.decoder import DecoderLayout


class Cost(NamedTuple):
    flops: int
    bytes_read: int


class DecoderCosts:
    """Counts matrix products and attention. Each weight and cached position is read once a step.

    Of a mixture, only one token's experts count as read. Scales are not counted.
    """

    def __init__(self, layout: DecoderLayout, vocab_size: int, precision: Precision) -> None:
        self._windows = layout.windows
        self._q_size = layout.num_heads * layout.head_size
        kv_size = layout.num_kv_heads * layout.head_size
        widths = [layout.intermediate_size] * len(layout.windows)
        if mixture := layout.mixture:
            for index in set(range(len(widths))) - mixture.dense_layers:
                widths[index] = mixture.top_k * mixture.intermediate_size
        columns = (2 + layout.gated) * sum(widths) + 2 * (self._q_size + kv_size) * len(widths)
        self._body_weights = layout.hidden_size * columns
        self._head_weights = layout.hidden_size * vocab_size
        self._position_bytes = 2 * kv_size * _itemsize(precision.kv)
        weight_size = _itemsize(precision.quantization or precision.weights)
        self.weight_bytes = (self._body_weights + self._head_weights) * weight_size

    def of(self, workload: Workload) -> Cost:
        requests, prompt = workload.requests, workload.prompt_tokens
        steps = []
        if workload.timed != "decode":
            steps.append(self._step(requests, 0, prompt))
        if workload.timed != "prompt":
            positions = range(prompt, prompt + workload.output_tokens - 1)
            steps += [self._step(requests, position, position + 1) for position in positions]
        return Cost(*map(sum, zip(*steps, strict=True)))

    def _step(self, requests: int, start: int, end: int) -> Cost:
        def seen(length: int) -> int:
            return sum(min(length, window or length) for window in self._windows)

        attended = sum(seen(position + 1) for position in range(start, end))
        products = (end - start) * self._body_weights + self._head_weights
        return Cost(
            flops=2 * requests * (products + 2 * self._q_size * attended),
            bytes_read=self.weight_bytes + requests * seen(start) * self._position_bytes,
        )


def _itemsize(dtype: str) -> int:
    return {"float32": 4, "int8": 1}.get(dtype, 2)
