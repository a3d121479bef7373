"""The `cuda-emulated` backend: runs the CUDA backend's own code on the CPU, for tests."""

from __future__ import annotations

import os
import sys
from importlib.util import find_spec
from typing import TYPE_CHECKING

from pydantic import Field

from ferrule.backends.cuda.backend import CudaBackend, CudaOptions
from ferrule.backends.cuda.toolchain import interpreter_is_on
from ferrule.backends.sdk import BackendError, Defaults, Probe

if TYPE_CHECKING:
    from ferrule.backends.cuda.runtime import Runtime


class EmulatedOptions(CudaOptions):
    """The options of `--device cuda`, and the properties of the GPU to emulate."""

    self_check: bool = False
    memory_mib: int = Field(default=1024, ge=1)
    architecture: int = 90
    multiprocessors: int = Field(default=4, ge=1)
    """The number of SMs. The default is low, because the interpreter runs one program at a time."""


class EmulatedCudaBackend(CudaBackend):
    """The CUDA backend on Triton's interpreter, with emulated streams, graphs and memory."""

    name = "cuda-emulated"
    auto_priority = 0
    Options = EmulatedOptions
    options: EmulatedOptions
    timing_repeats = 1

    @classmethod
    def probe(cls) -> Probe:
        if find_spec("triton") is None:
            return Probe(available=False, detail="Triton is not installed")
        return Probe(available=True, detail="the CUDA kernels in Triton's interpreter; very slow")

    def defaults(self) -> Defaults:
        return Defaults(max_num_seqs=4, max_num_batched_tokens=64, overlap=True)

    def create_runtime(self, rank: int) -> Runtime:
        if "triton" not in sys.modules:
            os.environ["TRITON_INTERPRET"] = "1"  # Triton offers no other switch
        if not interpreter_is_on():
            raise BackendError(
                f"device {self.name!r} needs TRITON_INTERPRET=1 in the environment, "
                "because something in this process has already imported Triton"
            )
        from ferrule.backends.cuda.emulated.runtime import EmulatedRuntime
        from ferrule.backends.cuda.runtime import Chip

        options = self.options
        description = f"an emulated sm_{options.architecture} with {options.memory_mib} MiB"
        chip = Chip(description, options.architecture, options.multiprocessors)
        return EmulatedRuntime(chip, options.memory_mib * 2**20)
