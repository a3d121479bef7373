"""Provides the CUDA device: the emulated GPU, or with TRITON_INTERPRET=0 a real one."""

from contextlib import closing

import pytest

from ferrule.backends.cuda.toolchain import interpreter_is_on
from ferrule.backends.sdk import Plugins
from ferrule.core.config import EngineOptions
from ferrule.frontend.checkpoint.resolve import resolve_config

EMULATED = interpreter_is_on()
DEVICE = "cuda-emulated" if EMULATED else "cuda"
DTYPES = ["float32", "float16", "bfloat16"]


@pytest.fixture(scope="module")
def device(tiny_llama):
    options = {"memory_mib": 2**14} if EMULATED else {}
    config = resolve_config(EngineOptions(model=str(tiny_llama), backend_options=options))
    with closing(Plugins.discover().choose_backend(DEVICE)(config).create_device(0)) as device:
        yield device
