"""A plugin whose collectives are wrong in the usual ways."""

import torch.distributed as dist

from ferrule.backends.portable.backend import PortableBackend
from ferrule.backends.sdk import hookimpl
from ferrule.backends.sdk_torch import HostCollectives


class CarelessCollectives(HostCollectives):
    def all_reduce(self, x):
        dist.all_reduce(x)
        return x

    def all_reduce_in_place(self, x):
        return x

    def all_gather(self, x, widths):
        return super().all_gather(x, widths).roll(widths[0], 1)


class CarelessBackend(PortableBackend):
    name = "careless"

    def create_collectives(self, device):
        return CarelessCollectives(self.placement)


@hookimpl
def ferrule_register_backends():
    return [CarelessBackend]
