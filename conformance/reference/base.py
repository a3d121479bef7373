"""The base class of the reference models: checkpoint reading, per-op observation and pooling."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import ClassVar, NamedTuple, TypeAlias

import numpy as np
from safetensors import safe_open

from ferrule.conformance.check import NotRun
from ferrule.conformance.compare import rounded
from ferrule.conformance.reference import ops
from ferrule.core.config import Activation, FloatType, ModelSpec
from ferrule.core.contract.device import HostArray, Precision

_TILE_ROWS = 8192
"""The rows of a matrix converted at a time. A large LM head in float64 takes gigabytes."""


class Stage(NamedTuple):
    """One op of the forward pass."""

    module: str
    """The module's name in the checkpoint."""
    kind: str


Observer: TypeAlias = Callable[[Stage, tuple[HostArray, ...]], tuple[HostArray, ...]]
"""A callback that gets each stage's results, and returns those that the pass continues from."""


class Reference(ABC):
    """A float64 model that runs one whole sequence without a KV cache.

    Given a `precision`, it first rounds weights and KV as a backend would store them. Given
    `tensors`, it reads those in place of the spec's files.
    """

    renames: ClassVar[dict[str, str]]
    """Regex substitutions from a checkpoint's tensor names to the names that the class reads."""

    def __init__(
        self,
        spec: ModelSpec,
        precision: Precision | None = None,
        observe: Observer | None = None,
        tensors: Mapping[str, HostArray] | None = None,
    ) -> None:
        self.config, self._pooling, self._observe = spec.config, spec.pooling, observe
        self.weight_type: FloatType | None = precision.weights if precision else None
        self.kv_type: FloatType | None = precision.kv if precision else None
        self.round_inputs: Callable[[HostArray], HostArray] = ops.to_f64
        """What is done to the inputs of each product, apart from the experts'."""
        self._locations: dict[str, tuple[Callable[[str], HostArray], str]] = {}
        if tensors is not None:
            self._add(tensors.__getitem__, tensors)
        else:
            for file in spec.weight_files:
                self._index(file)

    @abstractmethod
    def hidden(self, token_ids: Sequence[int], second_segment: int | None = None) -> HostArray:
        """Returns the final hidden states, `[tokens, hidden_size]`."""

    def logits(self, token_ids: Sequence[int], first: int = 0) -> HostArray:
        """Returns the next-token logits at each position from `first` on, `[tokens, vocab]`."""
        raise NotRun("the model does not generate")

    def pooled(self, token_ids: Sequence[int], second_segment: int | None = None) -> HostArray:
        pooling, hidden = self._pooling, self.hidden(token_ids, second_segment)
        assert pooling is not None
        rows = {"mean": hidden, "cls": hidden[:1], "last": hidden[-1:]}[pooling.mode]
        x = self.stage("pooling", "mean_rows", rows.mean(0, keepdims=True))
        for dense in pooling.layers:
            for file in dense.weight_files:  # each has the same names, so the latest must win
                self._index(file)
            x = self.stage(dense.name, "linear", self.linear(self._renamed(dense.name), x))
            x = self.stage(dense.name, "activate", ops.activate(dense.activation, x))
        if pooling.normalize:
            x = self.stage("normalize", "rms_norm", x / np.linalg.norm(x))
        row: HostArray = x[0]
        return row

    def stages(self, module: str, kind: str, *results: HostArray) -> tuple[HostArray, ...]:
        """Passes one op's results through the observer, if there is one."""
        if self._observe is None:
            return results
        # The name of some tensor in the module shows how the checkpoint spells it.
        inner = next((name for name in self._locations if name.startswith(f"{module}.")), None)
        if inner is not None:
            module = self._locations[inner][1].rsplit(".", inner.count(".") - module.count("."))[0]
        return self._observe(Stage(module, kind), results)

    def stage(self, module: str, kind: str, result: HostArray) -> HostArray:
        return self.stages(module, kind, result)[0]

    def has(self, module: str, tensor: str = "weight") -> bool:
        return f"{module}.{tensor}" in self._locations

    def read(self, module: str, tensor: str = "weight") -> HostArray:
        read, name = self._locations[f"{module}.{tensor}"]
        return read(name)

    def rows(self, module: str, indices: Sequence[int] | HostArray) -> HostArray:
        return round_to(self.read(module)[np.asarray(indices, int)], self.weight_type)

    def linear(self, module: str, x: HostArray, *, transposed: bool = False) -> HostArray:
        weight, x = self.read(module).T if transposed else self.read(module), self.round_inputs(x)
        tiles = np.split(weight, range(_TILE_ROWS, len(weight), _TILE_ROWS))
        product = np.hstack([ops.linear(x, round_to(tile, self.weight_type)) for tile in tiles])
        return (
            product + ops.to_f64(self.read(module, "bias")) if self.has(module, "bias") else product
        )

    def expert_matrices(self, module: str, count: int) -> Iterator[list[HostArray]]:
        """Yields each expert's gate, up and down."""
        if self.has(module, "gate_up_proj"):  # all experts in two tensors
            pairs = zip(
                self.read(module, "gate_up_proj"), self.read(module, "down_proj"), strict=True
            )
            stored = ([*np.split(gate_up, 2), down] for gate_up, down in pairs)
        else:
            parts = "gate_proj", "up_proj", "down_proj"
            stored = ([self.read(f"{module}.{i}.{part}") for part in parts] for i in range(count))
        return ([round_to(matrix, self.weight_type) for matrix in expert] for expert in stored)

    def _renamed(self, name: str) -> str:
        for pattern, replacement in self.renames.items():
            name = re.sub(pattern, replacement, name)
        return name

    def _index(self, path: str) -> None:
        file = safe_open(path, "numpy")  # kept open: reopening costs more than a small layer
        self._add(file.get_tensor, file.keys())

    def _add(self, read: Callable[[str], HostArray], names: Iterable[str]) -> None:
        self._locations |= {self._renamed(name): (read, name) for name in names}


def round_to(array: HostArray, dtype: FloatType | None) -> HostArray:
    return ops.to_f64(array) if dtype is None else rounded(array, dtype)


def activation_from_name(name: str) -> Activation:
    """Converts transformers' name for an activation to Ferrule's."""
    if name in ("gelu_new", "gelu_fast", "gelu_pytorch_tanh"):
        return "gelu_tanh"
    known: dict[str, Activation] = {"silu": "silu", "swish": "silu", "gelu": "gelu", "relu": "relu"}
    if name not in known:
        raise NotRun(f"the suite has no reference for the activation {name}")
    return known[name]
