"""A plugin whose collectives are wrong in the usual ways."""

import torch.distributed as dist

from ferrule.backends.portable.backend import PortableBackend
from ferrule.backends.sdk import hookimpl
from ferrule.backends.sdk_torch import HostCollectives


class FaultyCollectives(HostCollectives):
    def all_reduce(self, x):
        dist.all_reduce(x)
        return x

    def all_reduce_in_place(self, x):
        return x

    def all_gather(self, x, widths):
        return super().all_gather(x, widths).roll(widths[0], 1)


class FaultyBackend(PortableBackend):
    name = "faulty"

    def create_collectives(self, device):
        return FaultyCollectives(self.placement)


@hookimpl
def ferrule_register_backends():
    return [FaultyBackend]
