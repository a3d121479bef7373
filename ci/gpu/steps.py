"""Runs GPU steps in this process: `python -m ci.gpu.steps full|dry RESULTS_FOLDER STEP...`."""

import argparse
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

from ci.gpu import benchmarks, checks
from ci.gpu.benchmarks import one_stream
from ci.gpu.context import StepContext
from ci.gpu.startup import startup
from ferrule.core.logs import configure_logging

_large_model = partial(one_stream, shape="llama-3.1-8b")
_small_model = partial(one_stream, shape="llama-3.2-1b")

STEPS: dict[str, Callable[[StepContext], None]] = {
    "machine": benchmarks.machine,
    "self-check": checks.self_check,
    "reference": checks.reference,
    "decode-8b": partial(_large_model, bandwidth_fraction=0.82, prompt_ms=220),
    "decode-8b-int4": partial(_large_model, quantization="int4"),
    "decode-8b-fp8": partial(_large_model, quantization="fp8"),
    "decode-1b": partial(_small_model, bandwidth_fraction=0.65),
    "throughput": benchmarks.throughput,
    "tune": benchmarks.tune,
    "decode-1b-pdl": partial(_small_model, backend_options={"dependent_launch": True}),
    "attention": benchmarks.attention,
    "experts": partial(one_stream, shape="qwen3-30b-a3b", layers=6),
    "int8": partial(_small_model, quantization="int8"),
    "sanitizer": checks.every_kernel,
    "nccl": checks.nccl,
    "fault": checks.fault,
    "start-up": startup,
    "quantized-reference": checks.quantized_reference,
    "family-reference": checks.family_reference,
    "decode-hybrid": partial(one_stream, shape="qwen3.5-0.8b"),
    "family-sanitizer": checks.family_kernels,
    "self-check-int4": partial(checks.self_check, quantization="int4"),
    "self-check-fp8": partial(checks.self_check, quantization="fp8", kv_cache_dtype="fp8"),
    "op-times": benchmarks.op_times,
    "throughput-transformers": benchmarks.throughput_of_transformers,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("size", choices=["full", "dry"])
    parser.add_argument("results", type=Path)
    parser.add_argument("--lock", type=int, default=os.open(__file__, os.O_RDONLY))
    parser.add_argument("names", nargs="+", choices=STEPS)
    options = parser.parse_args()
    configure_logging()
    for name in options.names:
        print(f"step {name}", flush=True)
        STEPS[name](StepContext(options.size == "dry", options.results, options.lock))
