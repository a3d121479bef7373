"""The `jax` backend, which has static shapes and compiles them all before the first request."""

from importlib.metadata import version
from typing import Any

from pydantic import Field

from ferrule.backends import sdk


class JaxOptions(sdk.BackendOptions):
    """The keys of `--backend-option` for `--device jax`."""

    platform: str | None = None
    """The platform as `jax.devices` names it, such as "cpu". By default, JAX's own choice."""
    max_prefills: int = Field(default=4, ge=1)
    """The most prefills in one step."""
    bucket_growth: int = Field(default=4, ge=2)
    """The ratio between consecutive buckets. A lower one pads less and compiles more."""


class JaxBackend(sdk.RunnerBackend):
    """Runs models on a JAX device, with an XLA executable for each bucket."""

    name = "jax"
    contract_version = 1
    runtime = "jax"
    Options = JaxOptions
    options: JaxOptions

    @classmethod
    def probe(cls) -> sdk.Probe:
        # Asking JAX for its devices would claim them, and `ferrule devices` must not.
        return sdk.Probe(available=True, detail=f"XLA through jax {version('jax')}")

    def capabilities(self) -> sdk.Capabilities:
        return sdk.Capabilities(eager_fallback=False, caches_graphs=True)  # an eager step compiles

    def defaults(self) -> sdk.Defaults:
        return sdk.Defaults(
            max_num_seqs=16, max_num_batched_tokens=128, block_size=32, overlap=True
        )

    def step_limits(self) -> sdk.StepLimits:
        # With the phases apart, buckets are two short lists and not their product.
        return sdk.StepLimits(max_prefills=self.options.max_prefills, mixed_phases=False)

    def precision(self) -> sdk.Precision:
        from ferrule_jax.device import find_devices

        if self.config.dtype == "auto" and find_devices(self.options.platform)[0].platform == "cpu":
            return sdk.Precision("float32", "float32", "float32")  # XLA widens 16 bits at every use
        return super().precision()

    def buckets(self, settings: sdk.Settings) -> list[sdk.StepShape]:
        """Returns decode and prefill buckets of one table width: attention skips unused blocks."""
        limits, width = settings.limits, sdk.full_table_width(settings)
        prefills = min(limits.max_prefills, limits.capacity)
        decode, prefill = self._sizes(1, limits.capacity), self._sizes(32, limits.max_tokens)
        return [
            *(sdk.StepShape(n, n, width, decode_only=True) for n in decode),
            *(sdk.StepShape(n, min(n, prefills), width, decode_only=False) for n in prefill),
        ]

    def create_device(self, rank: int) -> sdk.Device[Any]:
        from ferrule_jax.device import JaxDevice, find_devices

        return JaxDevice(find_devices(self.options.platform)[rank])

    def create_capturer(self, device: Any) -> sdk.GraphCapturer:
        from ferrule_jax.graphs import XlaCompiler

        return XlaCompiler()

    def _sizes(self, smallest: int, largest: int) -> list[int]:
        if smallest >= largest:
            return [largest]
        return [smallest, *self._sizes(smallest * self.options.bucket_growth, largest)]
