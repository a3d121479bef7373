"""Emulates CUDA stream capture: freezes scalars and addresses, and refuses host round trips."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ferrule.backends.sdk import BackendError
from ferrule.backends.sdk_torch import poison

_aten = torch.ops.aten
_ALLOCATIONS = {_aten.empty, _aten.empty_like, _aten.empty_strided, _aten.new_empty}
_INDEXING = {_aten.index, _aten.index_put, _aten.index_put_}
_HOST_READS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def capture_error(action: str) -> BackendError:
    return BackendError(f"{action} is not allowed while a CUDA graph is being captured")


class Recorder(TorchDispatchMode):
    """Records torch's ops as `steps`. As in a real capture, none takes effect until replay."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.steps: list[Callable[[], object]] = []
        self._pool: list[Tensor] = []

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        self._check(func, args)
        call = partial(func, *args, **kwargs or {})
        if func.is_view or func.overloadpacket is _aten._unsafe_view:
            return call()
        if func._schema.is_mutable:
            self.steps.append(call)
            return (kwargs or {}).get("out", args[0]) if func._schema.returns else None
        result = call()
        outputs = [poison(leaf) for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        self._pool += outputs
        if func.overloadpacket not in _ALLOCATIONS:
            self.steps.append(partial(_run_into, outputs, call))
        return result

    def replay(self) -> None:
        for step in self.steps:
            step()
        for tensor in self._pool:  # the next graph is free to overwrite all of it
            poison(tensor)

    def _check(self, func: Any, args: tuple[Any, ...]) -> None:
        if func.overloadpacket is _aten.lift_fresh and args[0].ndim:
            raise capture_error("making a tensor from host data")
        if func.overloadpacket in _INDEXING:
            if any(index is not None and index.dtype == torch.bool for index in args[1]):
                raise capture_error("indexing with a mask")
        elif _HOST_READS.intersection(func.tags):
            raise capture_error(f"reading device memory ({func})")


def _run_into(outputs: list[Tensor], call: Callable[[], object]) -> None:
    results = [leaf for leaf in tree_leaves(call()) if isinstance(leaf, Tensor)]
    for output, result in zip(outputs, results, strict=True):
        output.copy_(result)


class NoHostReads(TorchFunctionMode):
    """Refuses the host reads that bypass the dispatcher on a CPU tensor, such as `tolist`."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func in (Tensor.tolist, Tensor.numpy, Tensor.cpu, Tensor.__array__):
            raise capture_error(f"reading device memory ({func.__name__})")
        return func(*args, **kwargs or {})
