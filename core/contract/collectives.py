"""The tensor-parallel interface: a worker's placement, and the collectives between ranks."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic

from ferrule.core.contract.device import A
from ferrule.core.contract.interface import Interface


@dataclass(frozen=True, slots=True, kw_only=True)
class Placement:
    """Where one worker process stands among the others. The defaults describe a lone worker."""

    rank: int = 0
    """This worker's tensor-parallel rank."""
    size: int = 1
    """The tensor-parallel size: the number of ranks that the model is sharded across."""
    local_rank: int = 0
    """This worker's index among all workers on this machine, and so its device's index."""
    local_size: int = 1
    """The number of workers on this machine, over all replicas. They share its cores and memory."""
    rendezvous: str = ""
    """The address at which the ranks find one another. `sdk_torch.open_store` opens it."""
    timeout_seconds: float = 600
    """The timeout to give the collectives library.

    The engine's own timeout is shorter, so that it can name the rank at fault.
    """


class Collectives(Interface, Generic[A]):
    """The all-reduce and all-gather between tensor-parallel ranks.

    Every rank makes the same calls in the same order, and must get bit-identical results.
    """

    rank: int
    size: int

    @abstractmethod
    def all_reduce(self, x: A) -> A:
        """Returns the sum over all ranks of `x`, `[rows, features]`, as a new array."""

    def all_reduce_in_place(self, x: A) -> A:
        """Returns the same sum as `all_reduce`, and may overwrite `x` to do so."""
        return self.all_reduce(x)

    @abstractmethod
    def all_gather(self, x: A, widths: Sequence[int]) -> A:
        """Concatenates the first `widths[rank]` columns of each rank's `x`, in order of rank.

        `x` has the same shape and type on every rank.
        """
