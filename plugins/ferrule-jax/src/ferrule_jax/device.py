"""The `Device` for one JAX device: copies to and from it, and its memory."""

from contextlib import ExitStack
from typing import Any

import jax
from jax import Array
from jax import numpy as jnp

from ferrule.backends import sdk
from ferrule_jax.graphs import describe_compiler
from ferrule_jax.runtime import JaxRuntime


def find_devices(platform: str | None) -> list[Any]:
    try:
        return list(jax.local_devices(backend=platform))
    except RuntimeError as error:
        raise sdk.ConfigError(f"--backend-option platform={platform}: {error}") from None


class JaxDevice(sdk.ArrayDevice):
    """One JAX device. It counts compilations by listening to JAX's monitoring events."""

    def __init__(self, jax_device: Any) -> None:
        super().__init__(JaxRuntime(), f"jax {jax.__version__} on {jax_device.device_kind}")
        self._device = jax_device
        self.shares_host_memory = jax_device.platform == "cpu"
        self._compilations = 0
        self._listeners = ExitStack()
        jax.monitoring.register_event_duration_secs_listener(self._on_event)
        self._listeners.callback(jax.monitoring.unregister_event_duration_listener, self._on_event)

    def fingerprint(self) -> str:
        return describe_compiler(self._device)

    def store(self, array: sdk.HostArray, dtype: sdk.DType) -> Array:
        stored: Array = jax.device_put(array.astype(jnp.dtype(dtype)), self._device)
        return stored

    def zeros(self, shape: tuple[int, ...], dtype: sdk.DType) -> Array:
        return jnp.zeros(shape, dtype, device=self._device)

    def upload(self, tree: sdk.Tree) -> sdk.Tree:
        return jax.device_put(tree, self._device)

    def snapshot(self, array: Array) -> Array:
        # A later step may be donated the original, which deletes it.
        copy: Array = jax.device_put(array, may_alias=False)
        copy.copy_to_host_async()
        return copy

    def memory(self) -> sdk.MemoryReading:
        arrays = [a for a in jax.live_arrays(self._device.platform) if self._device in a.devices()]
        jax.block_until_ready(arrays)
        if self.shares_host_memory:  # the CPU client keeps no statistics
            held = sum(array.nbytes for array in arrays)
            return sdk.MemoryReading(*sdk.total_and_free_bytes(), held, held)
        stats = self._device.memory_stats()
        total, held = stats["bytes_limit"], stats["bytes_in_use"]
        # JAX cannot restart the peak, so it errs towards a smaller KV cache.
        return sdk.MemoryReading(total, total - held, held, stats["peak_bytes_in_use"])

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error)

    def count_compilations(self) -> int:
        return self._compilations

    def close(self) -> None:
        self._listeners.close()

    def _on_event(self, event: str, duration_secs: float, **details: str | int) -> None:
        self._compilations += event == "/jax/core/compile/backend_compile_duration"
