"""`Collectives` built on torch.distributed. Backends import them from `sdk_torch`."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from urllib.parse import urlsplit

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import FileStore, PrefixStore, Store, TCPStore  # type: ignore[attr-defined]

from ferrule.core.collective_tracker import collective_tracker
from ferrule.core.contract.collectives import Collectives, Placement


def open_store(placement: Placement) -> Store:
    """Opens the key-value store through which the ranks exchange what they need to connect."""
    timeout = timedelta(seconds=placement.timeout_seconds)
    if placement.rendezvous.startswith("file://"):
        store = FileStore(placement.rendezvous.removeprefix("file://"))
        store.set_timeout(timeout)
        return store
    url = urlsplit(placement.rendezvous)
    return PrefixStore(url.path, TCPStore(url.hostname or "", url.port or 0, timeout=timeout))


class TorchCollectives(Collectives[Tensor]):
    """Collectives over the library that torch has registered for the device, such as NCCL.

    It makes the process's default group, which lasts until the rank exits.
    """

    def __init__(self, placement: Placement, device: torch.device) -> None:
        self.rank, self.size = placement.rank, placement.size
        with collective_tracker:
            dist.init_process_group(
                dist.get_default_backend_for_device(device),
                store=open_store(placement),
                rank=self.rank,
                world_size=self.size,
                timeout=timedelta(seconds=placement.timeout_seconds),
                # Connects now, so that the library's buffers exist before memory is planned.
                device_id=None if device.type == "cpu" or device.index is None else device,
            )

    def all_reduce(self, x: Tensor) -> Tensor:
        total = x.clone(memory_format=torch.contiguous_format)
        self.issue(lambda: dist.all_reduce(total))
        return total

    def all_gather(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        parts = self._gather_parts(x.contiguous())
        return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], 1)

    def issue(self, collective: Callable[[], object]) -> None:
        """Makes one call into torch.distributed. Override it if a capturer must see the calls."""
        with collective_tracker:
            collective()

    def _gather_parts(self, x: Tensor) -> list[Tensor]:
        parts = [torch.empty_like(x) for _ in range(self.size)]
        self.issue(lambda: dist.all_gather(parts, x))
        return parts


class HostCollectives(TorchCollectives):
    """Collectives over gloo, for tensors in host memory.

    Sums go in order of rank, so a row has the same bits in any batch. gloo's own sum starts at
    another rank for each part of the array.
    """

    _SCATTER_FROM_BYTES = 2**20

    def __init__(self, placement: Placement) -> None:
        # gloo's threads inherit this. Where they outnumber the cores, one that wakes then waits its
        # turn, and does not take the core from a thread that it depends on.
        with suppress(AttributeError, OSError):  # not Linux, or not allowed
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        super().__init__(placement, torch.device("cpu"))

    def all_reduce(self, x: Tensor) -> Tensor:
        if self.size == 2 or x.nbytes < self._SCATTER_FROM_BYTES:
            return _sum_in_order(self._gather_parts(x.contiguous()))
        # Each rank sums a part: two exchanges, of `2 / size` times the bytes.
        parts = x.new_zeros((self.size, -(-x.numel() // self.size)))
        parts.view(-1)[: x.numel()].view(x.shape).copy_(x)
        mine = torch.empty_like(parts)
        self.issue(lambda: dist.all_to_all_single(mine, parts))
        return torch.cat(self._gather_parts(_sum_in_order(list(mine))))[: x.numel()].view(x.shape)


def _sum_in_order(parts: list[Tensor]) -> Tensor:
    """Sums in float32 with NumPy, because torch would wake its own threads, which then spin."""
    total = parts[0].float().numpy()
    with np.errstate(all="ignore"):  # padding rows may hold anything
        for part in parts[1:]:
            total += part.float().numpy()
    return torch.from_numpy(total).to(parts[0].dtype)
