"""The `cuda` backend: its options, defaults and graph buckets. It loads no torch until chosen."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from ferrule.backends.cuda.tiles import default_table_path, read_table
from ferrule.backends.cuda.toolchain import missing_triton_requirements
from ferrule.backends.sdk import (
    BackendOptions,
    Capabilities,
    Collectives,
    Defaults,
    Device,
    GraphCapturer,
    Precision,
    Probe,
    RunnerBackend,
    Settings,
    StepShape,
    TuningContext,
    decode_buckets,
    full_table_width,
    numpy_type,
)

if TYPE_CHECKING:
    from ferrule.backends.cuda.runtime import Runtime

logger = logging.getLogger(__name__)

_SMALL_MIXED_TOKENS = 32, 64, 96, 128, 192, 256, 320, 384, 448, 512, 640, 768, 896, 1024


class CudaOptions(BackendOptions):
    """The keys of `--backend-option` for `--device cuda`."""

    self_check: bool = True
    """Whether the first start compares each kernel with the portable op."""
    dependent_launch: bool = False
    """Whether to use programmatic dependent launch (PDL), from sm_90. On an H200 it was slower."""
    tiles: Path | None = None
    """The path of the tile table of `ferrule tune`. By default, the chip's in the cache folder."""


class CudaBackend(RunnerBackend):
    """Runs models on NVIDIA GPUs with Triton kernels, cuBLAS and CUDA graphs."""

    name = "cuda"
    contract_version = 1
    runtime = "torch"
    auto_priority = 100
    Options = CudaOptions
    options: CudaOptions
    timing_repeats: ClassVar[int] = 64
    """The number of calls in each graph that `tune` times."""

    @classmethod
    def probe(cls) -> Probe:
        from ferrule.backends.cuda.driver import describe_gpu, missing_gpu_requirements

        missing = missing_gpu_requirements() or missing_triton_requirements()
        return Probe(available=not missing, detail="; ".join(missing) or describe_gpu(0))

    def capabilities(self) -> Capabilities:
        return Capabilities(quantizations=("int8",), collectives=True)

    def defaults(self) -> Defaults:
        return Defaults(max_num_seqs=256, max_num_batched_tokens=8192, overlap=True)

    def precision(self) -> Precision:
        precision = replace(super().precision(), float32_logits=True)
        if self.config.dtype == "auto" and precision.activations == "float32":
            # float32 uses no tensor cores. bfloat16 has its range, so nothing overflows.
            return replace(precision, weights="bfloat16", activations="bfloat16", kv="bfloat16")
        return precision

    def create_runtime(self, rank: int) -> Runtime:
        from ferrule.backends.cuda.driver import DriverRuntime

        return DriverRuntime(rank)

    def create_device(self, rank: int) -> Device[Any]:
        runtime = self.create_runtime(rank)  # first: it may decide how Triton is imported
        from ferrule.backends.cuda.device import CudaDevice

        chip = runtime.chip.description
        path = self._table_path(chip)
        # A named table that is missing is about to be written, or its name is mistyped.
        if self.options.tiles and not os.path.exists(path):
            logger.warning("there is no tile table %s yet, so tiles are the defaults", path)
        tiles = read_table(path, chip) if os.path.exists(path) else {}
        return CudaDevice(runtime, tiles, self.options.dependent_launch)

    def create_capturer(self, device: Any) -> GraphCapturer:
        from ferrule.backends.cuda.graphs import CudaCapturer

        hidden_size = self.config.spec.config.get("hidden_size", 8192)
        itemsize = numpy_type(self.precision().activations).itemsize
        return CudaCapturer(device, row_bytes=hidden_size * itemsize)

    def create_collectives(self, device: Any) -> Collectives[Any]:
        runtime: Runtime = device.runtime
        return runtime.connect(self.placement)

    def buckets(self, settings: Settings) -> Sequence[StepShape]:
        """Returns the decode and mixed buckets.

        Each has the full table width, which is free because only the blocks in use are uploaded.
        """
        limits, width = settings.limits, full_table_width(settings)
        mixed = [
            StepShape(tokens, min(tokens, limits.capacity), width, decode_only=False)
            for tokens in _mixed_sizes(limits.max_tokens)
        ]
        return decode_buckets(settings) + mixed

    def self_checks(self) -> bool:
        return self.options.self_check

    def tune(self, context: TuningContext) -> Iterator[str]:
        from ferrule.backends.cuda.tuning import tune

        path = self._table_path(context.ops.device.describe())
        return tune(context, self.settings, path, self.timing_repeats)

    def _table_path(self, chip: str) -> Path:
        return self.options.tiles.expanduser() if self.options.tiles else default_table_path(chip)


def _mixed_sizes(budget: int) -> list[int]:
    """Returns the token counts, up to `budget`, of the buckets for steps that hold prefills.

    From 1,024 tokens on there are eight sizes to each doubling, so padding adds at most an eighth.
    """
    sizes = list(_SMALL_MIXED_TOKENS)
    while sizes[-1] < budget:
        sizes.append(sizes[-1] + 2 ** (sizes[-1].bit_length() - 4))
    return [*(size for size in sizes if size < budget), budget]
