"""A plugin whose collectives are wrong only at some sizes."""

import torch

from ferrule.backends.portable.backend import PortableBackend
from ferrule.backends.sdk import hookimpl
from ferrule.backends.sdk_torch import HostCollectives


class SizedCollectives(HostCollectives):
    def all_reduce(self, x):
        """Splits a large input by rows, and forgets the row that is left over."""
        total = super().all_reduce(x)
        if x.nbytes > 2**19 and len(x) % self.size:
            total[-1] = 0
        return total

    def all_reduce_in_place(self, x):
        """Has a kernel for mid-sized bfloat16 inputs that skips the last vector."""
        total = super().all_reduce(x)
        if x.dtype == torch.bfloat16 and 2**15 < x.nbytes <= 2**18:
            total[-1, -8:] = 0
        return total


class SizedBackend(PortableBackend):
    name = "sized"

    def create_collectives(self, device):
        return SizedCollectives(self.placement)


@hookimpl
def ferrule_register_backends():
    return [SizedBackend]
