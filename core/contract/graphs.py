"""The graph capture interface: a function is recorded once for a fixed shape, then replayed."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from ferrule.core.contract.interface import Interface
from ferrule.core.contract.ops import OpT
from ferrule.core.tree import Tree

StepFunction: TypeAlias = Callable[[Tree, Tree, Tree], tuple[Tree, Tree]]
"""The function that a graph captures: `fn(params, state, inputs) -> (outputs, state)`.

It reads no array but its arguments. A functional runtime donates `state`; an in-place one returns
the same arrays that it was given.
"""


@dataclass(frozen=True, slots=True, order=True)
class StepShape:
    """The size of a step, or of a bucket: a captured size that smaller steps are padded to."""

    tokens: int
    sequences: int
    table_width: int
    """The number of blocks in the longest block table."""
    decode_only: bool
    """Whether every sequence is decoding, and so has exactly one token."""

    def holds(self, step: "StepShape") -> bool:
        """Whether `step` can be padded to this shape."""
        return (
            step.tokens <= self.tokens
            and step.sequences <= self.sequences
            and step.table_width <= self.table_width
            and (step.decode_only or not self.decode_only)
        )


@dataclass(frozen=True, slots=True)
class GraphKey:
    """Identifies a graph: one of the runner's functions at one size."""

    function: str
    """The name of the runner's function, such as "body" for the model's forward pass."""
    rows: int
    bucket: StepShape | None = None
    """The step's bucket, for a function whose inputs are sized by the step's tokens, or None."""
    fingerprint: str = field(default="", compare=False)
    """A hex digest of all that decides the traced program, by which to cache it on disk.

    The values of the weights are not part of it, so a graph must take them as arguments. `capture`
    is given one if the backend has `caches_graphs` or no `eager_fallback`. Never cache by "".
    """


class Graph(Interface):
    """A captured `StepFunction` that can be replayed."""

    @abstractmethod
    def run(self, params: Tree, state: Tree, inputs: Tree, live_rows: int) -> tuple[Tree, Tree]:
        """Replays the graph on device arrays of the captured shapes. Returns outputs and state.

        The outputs must stay valid until this graph runs again. Rows from `live_rows` on are
        padding that nobody reads, so a device may skip them.
        """


class GraphCapturer(Interface):
    """Captures graphs for one device. It is called only during warmup, largest bucket first."""

    replays_host_reads: bool = False
    """Whether its graphs can hold ops that set `reads_device`. If not, such an op disables them."""

    @abstractmethod
    def estimate(self, keys: Sequence[GraphKey], step_bytes: int) -> int:
        """Returns the bytes that these graphs will keep, which the KV cache then leaves free.

        `step_bytes` is the peak memory of the largest step when it runs eagerly. With no
        `eager_fallback` it is worked out from the model's widths, and leaves out the scores and
        workspaces of attention: add what those take.
        """

    @abstractmethod
    def capture(
        self, key: GraphKey, function: StepFunction, params: Tree, state: Tree, inputs: Tree
    ) -> Graph:
        """Records `function` as a graph, and leaves `state` usable.

        `inputs` is all padding, so it is safe to run the function on it.
        """

    def serialize(self, graph: Graph) -> bytes | None:
        """Returns a captured graph as bytes for Ferrule's cache on disk, or None to keep nothing.

        It is called only if the backend has `caches_graphs`.
        """
        return None

    def deserialize(self, data: bytes, params: Tree, state: Tree, inputs: Tree) -> Graph:
        """Rebuilds a graph from what `serialize` gave for the same fingerprint, with no tracing.

        The other arguments are those of `capture`, which is called after all if this raises.
        """
        raise NotImplementedError("the capturer has `serialize`, but no `deserialize`")

    def adapt(self, op: OpT) -> OpT:
        """Returns the op to use in place of each chosen op, such as a wrapper that records it."""
        return op
