"""The interfaces of layers, and what a model gives its layers to build and to run.

A layer holds ops and no arrays, and is used in four stages:

    Layer(...)          validates its sizes; needs no device, so a bad config is refused early
    build(builder)      looks up ops for this rank's shard, and declares caches, tables and inputs
    load(reader)        reads its weights, and returns them packed on the device as `params`
    layer(params, x)    calls its ops; a pure function, so that a graph can capture it
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, MutableSequence, Sequence
from copy import copy
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any, Generic, NamedTuple, Self, cast

from ferrule.core.config import ModelSpec
from ferrule.core.contract.attention import Attention
from ferrule.core.contract.backend import Settings
from ferrule.core.contract.block import KVCache
from ferrule.core.contract.collective_ops import AllReduce
from ferrule.core.contract.device import A, HostArray
from ferrule.core.contract.model import TokenBatch
from ferrule.core.contract.ops import Linear, LinearSpec, Ops, OpT
from ferrule.core.contract.recurrent import RecurrentOp
from ferrule.core.errors import ModelError
from ferrule.core.tree import Tree
from ferrule.core.weight_format import Formats, WeightFormat
from ferrule.models.loader.reader import WeightReader
from ferrule.models.loader.shard import Rows, Shard


@dataclass(frozen=True)
class Projection(Generic[A]):
    """A `Linear` op, with the rows and the inputs of the checkpoint's modules that it takes."""

    op: Linear[A]
    outputs: Sequence[Rows]
    inputs: Shard

    def load(self, reader: WeightReader) -> Tree:
        spec = self.op.spec
        return self.op.pack(*reader.read_rows(self.outputs, self.inputs, spec.bias, spec.formats))

    def __call__(self, params: Tree, x: A) -> tuple[A, ...]:
        return self.op(params, x)


class Builder(Generic[A]):
    """Gives layers their ops, and collects the caches, tables and step inputs that they declare.

    Each `add_` method returns an index into the `ForwardContext`. Layers that give the same key
    share one table or input.
    """

    spec: ModelSpec
    ops: Ops[A]
    settings: Settings

    def __init__(self, spec: ModelSpec, ops: Ops[A], settings: Settings) -> None:
        self.spec, self.ops, self.settings = spec, ops, settings
        self.caches: list[Attention[A]] = []
        self.tables: dict[Hashable, Callable[[], HostArray]] = {}
        self.inputs: dict[Hashable, Callable[[TokenBatch], Tree]] = {}
        self._prefixes = [""]

    def under(self, *prefixes: str) -> Self:
        """Returns a builder for a module, which checkpoints store under any of these prefixes."""
        scoped = copy(self)
        scoped._prefixes = [outer + inner for outer in self._prefixes for inner in prefixes]
        return scoped

    def stored_formats(self, *names: str) -> Formats:
        """Returns the format of each of these matrices that a quantised checkpoint has."""
        known = self.spec.quantization.formats if self.spec.quantization else {}
        full_names = (prefix + name for prefix in self._prefixes for name in names)
        return tuple(known[name] for name in full_names if name in known)

    def format_of(self, *names: str, inputs: Shard | None = None) -> WeightFormat | None:
        """Returns the format that these matrices of a block all have, or None for floats.

        `inputs` is this rank's shard of their inputs, if it does not have them all.
        """
        if self.spec.quantization and self.spec.quantization.block_format:
            return self.spec.quantization.block_format
        formats = set(self.stored_formats(*names))
        format = formats.pop() if len(formats) == 1 else None
        if format is None or inputs is None or inputs.size == inputs.total:
            return format
        # A permuted matrix has a different, uneven number of each group's inputs on every rank.
        return None if format.permuted else format.from_column(inputs.start)

    def find_packed(self, kind: type[OpT], spec: Any, formats: Formats) -> OpT | None:
        """Returns an op that keeps as many as it can of the spec's matrices in their formats."""
        distinct = [format for format in dict.fromkeys(formats) if format]
        for count in range(len(distinct), 0, -1):
            for kept in combinations(distinct, count):
                some = tuple(format if format in kept else None for format in formats)
                if op := self.ops.find(kind, replace(spec, formats=some)):
                    return op
        return None

    def matrix_op(self, kind: type[OpT], spec: Any, formats: Formats) -> OpT:
        """Looks up an op that has matrices. Read them in the `formats` of the op's own spec.

        Those for which the device has no kernel are floats there, and so are dequantised.
        """
        return self.find_packed(kind, spec, formats) or self.ops.get(kind, spec)

    def linear(
        self, outputs: Sequence[Rows], inputs: Shard, bias: bool = False, sensitive: bool = False
    ) -> Projection[A]:
        """Looks up the op for some rows of linear modules that share an input."""
        widths = tuple(len(rows.indices) for rows in outputs)
        spec = LinearSpec(inputs.size, widths, bias, sensitive)
        formats = tuple(self.format_of(f"{rows.module}.weight", inputs=inputs) for rows in outputs)
        return Projection(
            self.matrix_op(Linear, spec, () if sensitive else formats), outputs, inputs
        )

    def add_cache(self, op: Attention[A] | KVCache | RecurrentOp[Any, A]) -> int:
        """Declares a layer's KV cache or state, which the runner allocates through `op`."""
        self.caches.append(cast(Attention[A], op))  # the runner calls only what all have
        return len(self.caches) - 1

    def add_table(self, key: Hashable, make: Callable[[], HostArray]) -> int:
        """Declares a constant float32 array, which is computed when the weights are loaded."""
        self.tables.setdefault(key, make)
        return list(self.tables).index(key)

    def add_input(self, key: Hashable, prepare: Callable[[TokenBatch], Tree]) -> int:
        """Declares arrays that the host computes for each step, sized by the step's shape."""
        self.inputs.setdefault(key, prepare)
        return list(self.inputs).index(key)

    def all_reduce(self) -> Callable[[A], A]:
        """Returns the op that sums over tensor-parallel ranks, or the identity for one rank."""
        return self.ops.get(AllReduce) if self.ops.collectives else lambda x: x


class ForwardContext(NamedTuple, Generic[A]):
    """What the layers declared to the `Builder`, as device arrays for one forward pass."""

    kv: MutableSequence[Tree]
    """Each cache's contents. A mixer replaces its entry with the one that its op returns."""
    metas: Sequence[Tree]
    """Each cache's attention metadata for this step."""
    tables: Sequence[A]
    inputs: Sequence[Tree]
    token_ids: Any = None
    shared: Any = None
    """A dict of the arrays that a layer leaves for later ones, under keys of its choice."""


class Layer(ABC, Generic[A]):
    """A part of a model that looks up its own ops and loads its own weights."""

    @property
    def active_weights(self) -> int:
        """The matrix entries that one token is multiplied by, over all ranks. 0 if not known."""
        return 0

    @abstractmethod
    def build(self, builder: Builder[A]) -> None: ...

    @abstractmethod
    def load(self, reader: WeightReader) -> Tree: ...


class InputLayer(Layer[A]):
    """A layer between the token embedding and the first block, such as learned positions."""

    @abstractmethod
    def __call__(self, params: Tree, x: A, context: ForwardContext[A]) -> A: ...


class Mixer(Layer[A]):
    """The part of a block that mixes tokens, such as attention. It declares any cache it needs."""

    @property
    def tensor_parallel_sizes(self) -> set[int]:
        """The numbers of ranks that the layer can be sharded across."""
        return {1}

    @abstractmethod
    def __call__(self, params: Tree, x: A, context: ForwardContext[A]) -> A: ...


class FeedForward(Layer[A]):
    """The part of a block that transforms each token on its own: an MLP or an MoE."""

    @abstractmethod
    def __call__(self, params: Tree, x: A) -> A: ...


def check_positive(**sizes: int) -> None:
    """Refuses a config that gives any of these sizes as less than 1."""
    for name, size in sizes.items():
        if size < 1:
            raise ModelError(f"config.json gives a {name} of {size}")
