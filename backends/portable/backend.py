"""The `portable` backend, which runs the portable ops eagerly on any torch device."""

from importlib.metadata import version
from typing import Any

from ferrule.backends.sdk import (
    BackendOptions,
    Capabilities,
    Collectives,
    ConfigError,
    Device,
    Precision,
    Probe,
    RunnerBackend,
)


class PortableOptions(BackendOptions):
    """The keys of `--backend-option` for `--device portable`."""

    torch_device: str = "cpu"
    """The torch device, such as "xpu:0". Several workers take consecutive indices from it."""


class PortableBackend(RunnerBackend):
    """Runs models with the portable ops and no graphs. It is the reference for other backends."""

    name = "portable"
    contract_version = 1
    runtime = "torch"
    Options = PortableOptions
    options: PortableOptions

    @classmethod
    def probe(cls) -> Probe:
        return Probe(available=True, detail=f"plain ops of torch {version('torch')}")

    def capabilities(self) -> Capabilities:
        return Capabilities(collectives=True)

    def create_device(self, rank: int) -> Device[Any]:
        from ferrule.backends.sdk_torch import TorchDevice

        name = self.options.torch_device
        kind, _, first = name.partition(":")
        try:
            is_numbered = kind != "cpu" and self.placement.local_size > 1
            device = TorchDevice(f"{kind}:{int(first or 0) + rank}" if is_numbered else name)
            device.download(device.zeros((1,), "int32")).wait()
        except Exception as error:  # torch raises many kinds for a device that it lacks
            reason = str(error).strip().partition("\n")[0].partition(". ")[0]
            raise ConfigError(f"--backend-option torch_device={name}: {reason}") from None
        return device

    def create_collectives(self, device: Any) -> Collectives[Any]:
        from ferrule.backends.sdk_torch import HostCollectives, TorchCollectives

        if device.shares_host_memory:
            return HostCollectives(self.placement)
        return TorchCollectives(self.placement, device.torch_device)

    def precision(self) -> Precision:
        if self.config.dtype == "auto" and self.options.torch_device.startswith("cpu"):
            # torch's 16-bit matmuls are slow on most processors.
            return Precision("float32", "float32", "float32")
        return super().precision()
