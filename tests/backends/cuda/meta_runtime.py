"""Opens engines of real model shapes on torch's meta device, where nothing is computed."""

import json
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch

from ferrule.backends import sdk
from ferrule.backends.cuda.backend import CudaBackend
from ferrule.backends.cuda.emulated.scaled_mm import check_operands
from ferrule.backends.cuda.runtime import Chip, GraphPool, Runtime
from ferrule.core.config import EngineOptions
from ferrule.core.startup import start_engine
from ferrule.frontend.checkpoint.resolve import resolve_config
from ferrule.models.loader.dummy import DummyWeights
from ferrule.models.loader.quantizers import Fp8Quantizer, Int4Quantizer
from tests.backends.cuda.real_shapes import REAL_SHAPES

SHAPES = Path(__file__).parents[3] / "ci/gpu/shapes"
QUANTIZERS = {"int4": Int4Quantizer, "fp8": Fp8Quantizer}
OPTIONS = {
    "device": "shapes-only",
    "load_format": "dummy",
    "backend_options": {"self_check": False},
}
DONE = SimpleNamespace(query=lambda: True, synchronize=lambda: None)


class NoOpGraphPool(GraphPool):
    """A graph pool whose replays do nothing."""

    def warm_up(self, work):
        return work()

    def capture(self, work):
        return lambda: None


class MetaRuntime(Runtime):
    """A `Runtime` that runs nothing, and logs its launches and the sizes of its uploads."""

    def __init__(self, architecture=90):
        self.chip = Chip(f"sm_{architecture}", architecture, 132)
        self.torch_device = torch.device("meta")
        self.variants = {}
        self.launches, self.uploads = [], []

    def launch(self, kernel, grid, *arguments, **constants):
        assert all(0 < size <= most for size, most in zip(grid, (2**31 - 1, 65535), strict=False))
        self.launches.append(SimpleNamespace(name=kernel.__name__, grid=grid, constants=constants))

    def empty(self, shape, dtype):
        return torch.empty(shape, dtype=dtype, device="meta")

    def pinned(self, num_bytes):
        return torch.zeros(num_bytes, dtype=torch.uint8)

    def copy_in(self, target, pinned):
        self.uploads.append(len(pinned))
        return DONE

    def copy_out(self, pinned, source):
        pinned.zero_()
        return DONE

    def scaled_matmul(self, *operands):
        check_operands(self, *operands)
        return super().scaled_matmul(*operands)

    def create_graph_pool(self):
        return NoOpGraphPool()

    def memory(self):
        return sdk.MemoryReading(80 * 2**30, 80 * 2**30, 0, 0)

    def fault(self):
        return None

    def close(self):
        pass


def plugins_with(runtime):
    class Backend(CudaBackend):
        name = OPTIONS["device"]
        probe = classmethod(lambda cls: sdk.Probe(True, ""))

        def create_runtime(self, rank):
            return runtime

    class Plugin:
        @sdk.hookimpl
        def ferrule_register_backends(self):
            return [Backend]

    plugins = sdk.Plugins.discover()
    plugins.add(Backend.name, Plugin())
    return plugins


def open_real_shape(runtime, shape):
    """Opens an engine on `runtime` for one of `REAL_SHAPES`, with weights that take no memory."""
    import transformers

    def untouched_zeros(self, name, *shape, part=()):
        return np.zeros(shape, sdk.numpy_type("bfloat16"))[part]

    (architecture, model_type, changes), plugins = REAL_SHAPES[shape], plugins_with(runtime)
    stored = {"architectures": [architecture], "dtype": "bfloat16", **changes}
    with TemporaryDirectory() as folder, patch.object(DummyWeights, "read", untouched_zeros):
        transformers.AutoConfig.for_model(model_type, **stored).save_pretrained(folder)
        config = resolve_config(EngineOptions(model=folder, **OPTIONS), plugins)
        return closing(start_engine(config, plugins))


def open_shape(runtime, shape, layers=1, max_position_embeddings=None, **options):
    """Opens an engine on `runtime` for one of the model shapes in `ci/gpu/shapes`."""
    config = json.loads((SHAPES / shape / "config.json").read_text())
    config |= {"num_hidden_layers": layers, "layer_types": ["full_attention"] * layers}
    spec = sdk.ModelSpec(
        architecture=config["architectures"][0],
        config=config | {"tie_word_embeddings": True},
        weight_files=(),
        dtype="bfloat16",
        vocab_size=config["vocab_size"],
        max_length=max_position_embeddings or config["max_position_embeddings"],
    )
    if quantizer := QUANTIZERS.get(options.get("quantization")):
        name = options.pop("quantization")
        quantization = sdk.QuantizationSpec(method=name, block_format=quantizer.format)
        spec = spec.model_copy(update={"quantization": quantization})
    config = sdk.EngineConfig(spec=spec, model=shape, **OPTIONS | options)
    return closing(start_engine(config, plugins_with(runtime)))
