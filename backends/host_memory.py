"""Allocates and measures host memory, for devices whose arrays live in it."""

import errno
import mmap
import weakref
from pathlib import Path

import numpy as np
import psutil

from ferrule.core.contract.device import HostArray, MemoryReading
from ferrule.core.host import memory_limits


class HeldBytes:
    """Counts the bytes of the arrays that are alive, for a library that keeps no such count."""

    def __init__(self) -> None:
        self.total = 0

    def track(self, owner: object, num_bytes: int) -> None:
        """Counts `num_bytes` until `owner` is freed."""
        self.total += num_bytes
        weakref.finalize(owner, self._release, num_bytes)

    def reading(self) -> MemoryReading:
        return MemoryReading(*total_and_free_bytes(), self.total, self.total)

    def _release(self, num_bytes: int) -> None:
        self.total -= num_bytes


def map_zeros(num_bytes: int, *, huge_pages: bool = False) -> HostArray:
    """Maps page-aligned uint8 zeros, which take no memory until written and none once dropped."""
    try:
        pages = mmap.mmap(-1, max(num_bytes, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        if error.errno != errno.ENOMEM:
            raise
        raise MemoryError(f"cannot map {num_bytes} bytes") from error
    advice = getattr(mmap, "MADV_HUGEPAGE" if huge_pages else "MADV_NOHUGEPAGE", None)
    if advice is not None and Path("/sys/kernel/mm/transparent_hugepage").exists():
        pages.madvise(advice)
    return np.frombuffer(pages, np.uint8, num_bytes)


def total_and_free_bytes() -> tuple[int, int]:
    """Returns the host's total and free memory, within any cgroup limit on this process."""
    machine = psutil.virtual_memory()
    total, free = machine.total, machine.available
    for limit, used in memory_limits():
        total, free = min(total, limit), min(free, max(0, limit - used))
    return total, free
