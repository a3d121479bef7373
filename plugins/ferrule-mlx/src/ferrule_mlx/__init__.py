"""A Ferrule plugin that adds `--device mlx`. It imports MLX only once that device is chosen."""

from dataclasses import replace
from importlib.util import find_spec
from typing import Any

from ferrule.backends import sdk

MAX_KEYS = 2**16  # in one padded gather; a larger decode step runs eagerly, a row at a time


class MlxBackend(sdk.RunnerBackend):
    """Runs decode steps as compiled graphs, and steps with prompts eagerly and unpadded."""

    name = "mlx"
    contract_version = 1
    runtime = "mlx"

    @classmethod
    def probe(cls) -> sdk.Probe:
        found = find_spec("mlx") is not None
        return sdk.Probe(found, "Apple's MLX" if found else "install mlx, or mlx[cpu] on Linux")

    def defaults(self) -> sdk.Defaults:
        return sdk.Defaults(max_num_seqs=8, max_num_batched_tokens=512, overlap=True)

    def buckets(self, settings: sdk.Settings) -> list[sdk.StepShape]:
        # Attention gathers all of a bucket's block table, so short contexts get narrow ones.
        widths = {min(2**power, sdk.full_table_width(settings)) for power in range(4, 17)}
        shapes = [replace(b, table_width=w) for b in sdk.decode_buckets(settings) for w in widths]
        return [b for b in shapes if b.tokens * b.table_width * settings.block_size <= MAX_KEYS]

    def create_device(self, rank: int) -> sdk.Device[Any]:
        from ferrule_mlx.device import MlxDevice

        return MlxDevice()

    def create_capturer(self, device: Any) -> Any:
        return device.capturer


@sdk.hookimpl
def ferrule_register_backends() -> list[type[sdk.Backend]]:
    return [MlxBackend]


@sdk.hookimpl
def ferrule_register_ops(backend: sdk.Backend) -> list[type[sdk.Op[Any, Any]]]:
    if not isinstance(backend, MlxBackend):
        return []
    from ferrule_mlx.ops import MlxAttention, MlxExperts

    return [MlxAttention, MlxExperts]


@sdk.hookimpl
def ferrule_register_warmup(backend: sdk.Backend) -> list[sdk.WarmupTask]:
    task = sdk.WarmupTask("mlx: load the prefill kernels", lambda warmup: warmup.run_requests([17]))
    return [task] if isinstance(backend, MlxBackend) else []
