"""Provides CPU devices for each instruction set that this processor runs."""

from contextlib import closing

import pytest

from ferrule.backends.cpu.device import CpuDevice
from ferrule.backends.cpu.library import Library, usable_instruction_sets


@pytest.fixture(scope="module", params=usable_instruction_sets())
def device(request):
    with closing(CpuDevice(Library(request.param, threads=2))) as device:
        yield device


@pytest.fixture(scope="module")
def serial_device(device):
    """The same kernels as `device`, on one thread."""
    with closing(CpuDevice(Library(device.library.instruction_set, threads=1))) as serial:
        yield serial
