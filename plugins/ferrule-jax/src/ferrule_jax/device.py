"""The `Device` for one JAX device: copies to and from it, and its memory."""

from contextlib import ExitStack
from typing import Any

import jax
import numpy as np
from jax import Array
from jax import numpy as jnp

from ferrule.backends.sdk import (
    ConfigError,
    Device,
    Download,
    DType,
    HostArray,
    MemoryReading,
    Tree,
    leaves,
    map_leaves,
    total_and_free_bytes,
)


def find_devices(platform: str | None) -> list[Any]:
    try:
        return list(jax.local_devices(backend=platform))
    except RuntimeError as error:
        raise ConfigError(f"--backend-option platform={platform}: {error}") from None


class JaxDownload(Download):
    """An asynchronous copy of JAX arrays to the host."""

    def __init__(self, tree: Tree) -> None:
        # Copies, because a later step may be donated the originals, which deletes them.
        self._tree = jax.device_put(tree, may_alias=False)
        for array in leaves(self._tree):
            array.copy_to_host_async()

    def wait(self) -> Tree:
        return map_leaves(np.asarray, self._tree)


class JaxDevice(Device[Array]):
    """One JAX device. It counts compilations by listening to JAX's monitoring events."""

    def __init__(self, jax_device: Any) -> None:
        self._device = jax_device
        self.shares_host_memory = jax_device.platform == "cpu"
        self._compilations = 0
        self._listeners = ExitStack()
        jax.monitoring.register_event_duration_secs_listener(self._on_event)
        self._listeners.callback(jax.monitoring.unregister_event_duration_listener, self._on_event)

    def describe(self) -> str:
        return f"jax {jax.__version__} on {self._device.device_kind}"

    def store(self, array: HostArray, dtype: DType) -> Array:
        stored: Array = jax.device_put(array.astype(jnp.dtype(dtype)), self._device)
        return stored

    def zeros(self, shape: tuple[int, ...], dtype: DType) -> Array:
        return jnp.zeros(shape, dtype, device=self._device)

    def upload(self, tree: Tree) -> Tree:
        return jax.device_put(tree, self._device)

    def download(self, tree: Tree) -> Download:
        return JaxDownload(tree)

    def memory(self) -> MemoryReading:
        arrays = [a for a in jax.live_arrays(self._device.platform) if self._device in a.devices()]
        jax.block_until_ready(arrays)
        if self.shares_host_memory:  # the CPU client keeps no statistics
            held = sum(array.nbytes for array in arrays)
            return MemoryReading(*total_and_free_bytes(), held, held)
        stats = self._device.memory_stats()
        total, held = stats["bytes_limit"], stats["bytes_in_use"]
        # JAX cannot restart the peak, so it errs towards a smaller KV cache.
        return MemoryReading(total, total - held, held, stats["peak_bytes_in_use"])

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error)

    def count_compilations(self) -> int:
        return self._compilations

    def close(self) -> None:
        self._listeners.close()

    def _on_event(self, event: str, duration_secs: float, **details: str | int) -> None:
        self._compilations += event == "/jax/core/compile/backend_compile_duration"
