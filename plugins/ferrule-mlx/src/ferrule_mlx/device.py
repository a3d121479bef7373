"""MLX's default device as a Ferrule device: its arrays, its graphs, and when its work starts."""

from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np

from ferrule.backends import sdk
from ferrule.backends.sdk import Array, Tree


class MlxRuntime(sdk.ArrayRuntime):
    """`mlx.core`, which is lazy: ops and graphs only describe work, and `launch` starts it."""

    xp: Any = mx
    is_traced = True
    is_capturing = False
    arange: Any = staticmethod(mx.arange)

    def __init__(self) -> None:
        self.pending: list[Tree] = []  # updated state, which no download may depend on

    def launch(self, *outputs: Tree) -> None:
        if self.pending:  # to update a KV cache that running work still reads, MLX would copy it
            mx.synchronize()
        mx.async_eval(self.pending, outputs)
        self.pending.clear()

    def scatter(self, table: Array, indices: tuple[Array, ...], values: Array) -> Array:
        table[indices] = values
        if not self.is_capturing:
            self.pending.append(table)
        return table

    def linear(self, x: Array, weight: Array, bias: Array | None = None) -> Array:
        return x @ weight.T if bias is None else mx.addmm(bias, x, weight.T)

    def when(self, condition: Any, compute: Any, otherwise: Array) -> Array:
        with mx.stream(mx.cpu):  # the sampler's settings can be read while the GPU is busy
            is_needed = self.is_capturing or condition().any()
        return compute() if is_needed else otherwise


@dataclass
class MlxGraph(sdk.Graph):
    """A step function whose results wait for a launch, so that MLX can reuse the old state."""

    runtime: MlxRuntime
    function: sdk.StepFunction

    def run(self, params: Tree, state: Tree, inputs: Tree, live_rows: int) -> tuple[Tree, Tree]:
        self.runtime.pending.append(results := self.function(params, state, inputs))
        return results


@dataclass
class MlxCapturer(sdk.GraphCapturer):
    """Compiles all but the head, whose sampler could skip nothing: MLX's graphs cannot branch."""

    runtime: MlxRuntime

    def estimate(self, keys: object, step_bytes: int) -> int:
        return 0  # a compiled function keeps no arrays

    def capture(self, key: sdk.GraphKey, function: sdk.StepFunction, *example: Tree) -> sdk.Graph:
        if not key.function.startswith("head"):
            function, self.runtime.is_capturing = mx.compile(function), True
            function(*example)
            self.runtime.is_capturing = False
        return MlxGraph(self.runtime, function)


class MlxDevice(sdk.ArrayDevice):
    """The GPU, else the CPU. Until closed, it keeps weights resident and freed buffers few."""

    runtime: MlxRuntime
    to_device: Any = staticmethod(mx.array)
    snapshot: Any = staticmethod(mx.array)  # a new handle, which no `scatter` rebinds

    def __init__(self) -> None:
        info = mx.device_info()
        super().__init__(MlxRuntime(), f"mlx {MlxRuntime.xp.__version__} on {info['device_name']}")
        self._limit = int(info.get("max_recommended_working_set_size", 0))  # only a GPU has one
        self._old_limits = mx.set_wired_limit(self._limit), mx.set_cache_limit(2**30)
        self.capturer = MlxCapturer(self.runtime)

    def close(self) -> None:
        mx.set_wired_limit(self._old_limits[0])
        mx.set_cache_limit(self._old_limits[1])

    def to_host(self, array: Array) -> sdk.HostArray:
        dtype = str(array.dtype).removeprefix("mlx.core.")  # `np.array` refuses bfloat16
        return np.frombuffer(bytearray(array), dtype).reshape(array.shape)

    def upload(self, tree: Tree) -> Tree:
        self.runtime.launch()  # the last step, if it sampled nothing and so had no download
        return super().upload(tree)

    def download(self, tree: Tree) -> sdk.Download:
        self.runtime.launch(tree)
        return super().download(tree)

    def memory(self) -> sdk.MemoryReading:
        self.runtime.launch()
        mx.synchronize()
        (total, free), held = sdk.total_and_free_bytes(), mx.get_active_memory()
        total = self._limit or total
        return sdk.MemoryReading(total, max(0, min(free, total - held)), held, held)

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, MemoryError) or "malloc]" in str(error)
