"""MLX's GPU or CPU as a Ferrule device: its arrays, its graphs, and when its work starts."""

from copy import copy
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import mlx.core as mx
import numpy as np

from ferrule.backends import sdk
from ferrule.backends.sdk import Array, Tree


def _in_float64(reduce: Any, x: Array, **axes: Any) -> Array:
    return reduce(x.astype(mx.float64), **axes).astype(x.dtype)


class MlxRuntime(sdk.ArrayRuntime, sdk.GraphCapturer):
    """`mlx.core`, which is lazy: ops and graphs only describe work, and `launch` starts it."""

    xp: Any = mx
    is_traced = True
    arange: Any = staticmethod(mx.arange)

    def __init__(self) -> None:
        self.pending: list[Tree] = []
        if mx.default_device() == mx.cpu:  # its running float32 sums lose the tail of a long row
            wide = {name: partial(_in_float64, getattr(mx, name)) for name in ("sum", "mean")}
            self.xp = SimpleNamespace(**vars(mx) | wide)

    def launch(self, *outputs: Tree) -> None:
        if self.pending:  # to update a KV cache that running work still reads, MLX would copy it
            mx.synchronize()
        mx.async_eval(self.pending, outputs)
        self.pending.clear()

    def scatter(self, table: Array, indices: tuple[Array, ...], values: Array) -> Array:
        table[indices] = values
        self.pending.append(table)
        return table

    def linear(self, x: Array, weight: Array, bias: Array | None = None) -> Array:
        return x @ weight.T if bias is None else mx.addmm(bias, x, weight.T)

    def estimate(self, keys: object, step_bytes: int) -> int:
        return 0  # a compiled function keeps no arrays

    def capture(self, key: sdk.GraphKey, function: sdk.StepFunction, *example: Tree) -> sdk.Graph:
        self.launch()
        (compiled := mx.compile(function))(*example)
        self.pending.clear()  # the trace scattered to placeholders, which cannot be launched
        return MlxGraph(self, compiled)


@dataclass
class MlxGraph(sdk.Graph):
    """A function that `mx.compile` has traced for one bucket."""

    runtime: MlxRuntime
    compiled: sdk.StepFunction

    def run(self, params: Tree, state: Tree, inputs: Tree, live_rows: int) -> tuple[Tree, Tree]:
        # MLX updates the state in place only if it is launched after the caller drops the old one.
        self.runtime.pending.append(results := self.compiled(params, state, inputs))
        return results


class MlxDevice(sdk.ArrayDevice):
    """MLX's GPU or CPU. Both use the host's memory."""

    runtime: MlxRuntime
    to_device: Any = staticmethod(mx.array)
    snapshot: Any = staticmethod(copy)  # a new handle, which no `scatter` rebinds

    def __init__(self, kind: str | None) -> None:
        if kind == "gpu" and not mx.metal.is_available():
            raise sdk.ConfigError("--backend-option mlx_device=gpu: MLX finds no Metal GPU")
        mx.set_default_device(getattr(mx, kind) if kind else mx.default_device())
        info = mx.device_info()
        super().__init__(MlxRuntime(), f"mlx {MlxRuntime.xp.__version__} on {info['device_name']}")
        self._limit = int(info.get("max_recommended_working_set_size", 0))  # only a GPU has one
        mx.set_wired_limit(self._limit)  # or macOS may page the weights out between steps
        mx.set_cache_limit(2**30)  # or freed buffers of every size would fill the memory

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
