"""A worker's place among the others, and what the ranks of a split model exchange in a step."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic

from ferrule.core.contract.device import A


@dataclass(frozen=True, slots=True, kw_only=True)
class Placement:
    """Each worker is a process. The defaults describe the only one."""

    rank: int = 0
    size: int = 1
    """The ranks that the model is split across."""
    local_rank: int = 0
    """Its number among the workers on this machine, and so its device's."""
    local_size: int = 1
    """The workers on this machine, of all replicas. They share its cores and its memory."""
    rendezvous: str = ""
    """Where the ranks find one another. `sdk_torch.open_store` opens it."""
    timeout_seconds: float = 600
    """For a collective's own timeout. The engine gives up sooner, and names the rank at fault."""


class Collectives(ABC, Generic[A]):
    """Every rank makes the same calls in the same order, and must get the same bits from them."""

    rank: int
    size: int

    @abstractmethod
    def all_reduce(self, x: A) -> A:
        """The sum of each rank's `[rows, features]`, as a new array."""

    def all_reduce_in_place(self, x: A) -> A:
        """The same sum, for an `x` that nothing reads afterwards, so it may be overwritten."""
        return self.all_reduce(x)

    @abstractmethod
    def all_gather(self, x: A, widths: Sequence[int]) -> A:
        """The first `widths[rank]` columns of each rank's `x`, side by side. All `x` are alike."""
