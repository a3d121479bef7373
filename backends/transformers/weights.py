"""Loads a checkpoint into a transformers model, and moves it to the device a tensor at a time."""

from collections.abc import Mapping
from dataclasses import dataclass
from threading import Lock
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ferrule.backends.sdk_torch import map_zeros, to_numpy, to_tensor, torch_dtype
from ferrule.backends.transformers.architecture import (
    assign,
    build_hollow,
    class_and_config,
    running_transformers,
    shared_names,
)
from ferrule.backends.transformers.packed import Packer
from ferrule.core.config import ModelSpec
from ferrule.core.contract.device import Precision
from ferrule.core.contract.model import Weights
from ferrule.core.contract.ops import Ops
from ferrule.core.errors import ModelError
from ferrule.models.loader.checks import refuse_unread
from ferrule.models.loader.safetensors import SafetensorsFiles

_INDEX_TYPES = "int64", "int32", "bool"


@dataclass(frozen=True, slots=True)
class _LazyTensor:
    """A checkpoint's tensor, which is read when transformers indexes it, on any thread."""

    source: Weights | SafetensorsFiles
    name: str
    shape: tuple[int, ...]
    lock: Lock

    def __getitem__(self, index: Any) -> Tensor:
        with self.lock:
            array = self.source.read(self.name, *self.shape)
        if array.ndim < 2 or not array.size:
            return to_tensor(array)[index]
        # Once it is packed, its pages must go back to the system, which malloc's would not.
        pages = map_zeros(array.nbytes).view(array.dtype).reshape(array.shape)
        pages[...] = array
        return to_tensor(pages)[index]


def load_model(spec: ModelSpec, weights: Weights, precision: Precision) -> PreTrainedModel:
    """Loads the model on the host. transformers renames and merges tensors, but opens no file."""
    model_class, config = class_and_config(spec.architecture, spec.transformers_config or {})
    with running_transformers("its weights are loaded"):
        loaded: Any = model_class.from_pretrained(
            None,
            config=config,
            state_dict=_stored(spec, weights) if spec.weight_files else _dummies(spec, weights),
            dtype=_loaded_type(precision),
            use_kernels=False,  # they are code from the Hub
            ignore_mismatched_sizes=True,  # so that they are reported
            output_loading_info=True,
        )
    model: PreTrainedModel = loaded[0]
    report = loaded[1]
    if report["mismatched_keys"]:
        name, stored, implied = min(report["mismatched_keys"])
        raise ModelError(
            f"the tensor {name} has shape {list(stored)}, but config.json implies {list(implied)}"
        )
    if report["missing_keys"]:
        raise ModelError(f"the checkpoint has no tensor {min(report['missing_keys'])}")
    refuse_unread(report["unexpected_keys"])
    weights.skip("*")  # what is left is on transformers' own list of tensors to ignore
    return model


def place(
    model: PreTrainedModel, spec: ModelSpec, ops: Ops[Tensor], packers: Mapping[str, Packer]
) -> None:
    """Replaces each tensor by its packed form or its copy on the device, and so frees it."""
    precision, device = ops.precision, ops.device.zeros((1,), "float32").device
    loaded_type = _loaded_type(precision)

    def store(tensor: Tensor) -> Tensor:
        if not (tensor.is_floating_point() and tensor.numel()):
            return tensor.to(device)
        # A tensor of another type than the rest is one that the model keeps in float32.
        dtype = precision.activations if tensor.dtype == loaded_type else "float32"
        return ops.device.store(to_numpy(tensor.reshape(-1)), dtype).view(tensor.shape)

    buffers = dict(model.named_buffers(remove_duplicate=False))
    if loaded_type != torch_dtype(precision.activations):  # those it computed are rounded too
        exact, saved = dict(_hollow(spec).named_buffers()), set(model.state_dict())
        buffers |= {name: exact[name] for name in (buffers.keys() & exact.keys()) - saved}
    for name, buffer in buffers.items():
        assign(model, name, store(buffer))

    parameters = shared_names(model.named_parameters(remove_duplicate=False))
    parameters.sort(key=lambda each: each[0].numel())  # the largest first, at the lowest peak
    while parameters:
        parameter, names = parameters.pop()
        tensor, packer = parameter.detach(), packers.get(names[0])
        placed: object
        if packer and tensor.dtype == loaded_type:
            placed = packer.pack(tensor, device)
        else:
            placed = nn.Parameter(store(tensor), requires_grad=False)
        for name in names:
            assign(model, name, placed)


def _loaded_type(precision: Precision) -> torch.dtype:
    """Returns the type to load in. Where activations are float32, matrices need not be widened."""
    is_wide = precision.activations == "float32"
    return torch_dtype(precision.weights if is_wide else precision.activations)


def _stored(spec: ModelSpec, weights: Weights) -> dict[str, _LazyTensor]:
    files, lock, tensors = SafetensorsFiles(spec.weight_files), Lock(), {}
    for name in files.names():
        dtype, shape = files.info(name)  # `weights` checks floats, and refuses all else
        tensors[name] = _LazyTensor(files if dtype in _INDEX_TYPES else weights, name, shape, lock)
    return tensors


def _dummies(spec: ModelSpec, weights: Weights) -> dict[str, _LazyTensor | Tensor]:
    model, lock = _hollow(spec), Lock()
    buffers = dict(model.named_buffers())
    return {name: buffers[name] for name in buffers.keys() & model.state_dict().keys()} | {
        name: _LazyTensor(weights, name, tuple(parameter.shape), lock)
        for name, parameter in model.named_parameters()
    }


def _hollow(spec: ModelSpec) -> PreTrainedModel:
    with running_transformers("it is built"):
        return build_hollow(*class_and_config(spec.architecture, spec.transformers_config or {}))
