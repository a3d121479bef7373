"""Tests that every kernel compiles for real chips, fits them, and uses them as designed."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from ferrule.backends.cuda import kernels
from tests.backends.cuda.real_shapes import REAL_SHAPES

pytestmark = pytest.mark.slow
extended = pytest.mark.extended

SHARED_KIB = {"80": 163, "89": 99, "90": 227, "100": 227, "gfx942": 64}
TENSOR_MEMORY_COLUMNS = 512
SOURCE = "".join(path.read_text() for path in Path(kernels.__file__).parent.glob("*.py"))
KERNELS = set(re.findall(r"^def (\w+)\([^)]*\) -> None", SOURCE, re.M)) - {
    "pdl_wait",
    "store_or_merge",
}
KERNELS = {name for name in KERNELS if not name.startswith("_")}
GEMV = "multiply_packed_vector"


def compile_for(chip, *cases):
    command = [sys.executable, "-m", "tests.backends.cuda.compile_only", chip, *cases]
    output = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"}, text=True)
    variants = list(map(json.loads, output.splitlines()))
    assert [v for v in variants if v["shared"] > 1024 * SHARED_KIB[chip]] == []
    assert [v for v in variants if v.get("tensor_memory", 0) > TENSOR_MEMORY_COLUMNS] == []
    return variants


def named(variants, *prefixes):
    return [variant for variant in variants if variant["name"].startswith(prefixes)]


@pytest.mark.parametrize(
    "chip",
    # CI has the H100, and the NVIDIA chip with the least shared memory and no dependent launch.
    ["90", "89", *(pytest.param(chip, marks=extended) for chip in ("80", "100", "gfx942"))],
)
def test_every_kernel(chip):
    variants = compile_for(chip, "attention", "moe", "quantized", "hybrid", "remaining_kernels")
    # Only a chip that takes torch's `grouped_mm` has a kernel to follow it.
    unused = set() if chip in ("90", "100") else {"activate_choices"}
    assert {variant["name"] for variant in variants} == KERNELS - unused
    matmuls = named(variants, "attend_", "multiply_groups", "multiply_packed")
    matmuls = [variant for variant in matmuls if variant not in named(variants, GEMV)]
    chunked = named(variants, "prepare_chunks", "scan_chunks")
    assert all(variant["tensor_cores"] for variant in matmuls + chunked)
    if chip != "gfx942":
        assert [variant for variant in matmuls if not variant["copies_ahead"]] == []
        packed = named(variants, "multiply_packed", "dequantize_rows", "quantize_inputs", "rotate_")
        assert [variant for variant in packed if variant["flushes_subnormals"]] == []
        assert {variant["integer_conversions"] for variant in named(variants, GEMV)} == {0}
        # One wait, before any load, store, branch or return.
        assert {tuple(variant["waits"]) for variant in variants} == {(0,) * (int(chip) >= 90)}
    if chip in ("89", "90"):
        assert [variant for variant in variants if variant["spilled"]] == []


@pytest.mark.parametrize(
    "shape",
    [
        "qwen3-0.6b",
        pytest.param("llama-3.1-8b", marks=extended),
        *(pytest.param(f"eager-{each}", marks=extended) for each in ("int8", "int4", "fp8")),
    ],
)
def test_real_shapes_serve_with_what_warmup_compiled(shape):
    variants = compile_for("90", shape)
    assert [variant for variant in variants if variant["spilled"]] == []
    assert [variant["copies_ahead"] > 0 for variant in named(variants, "attend_")] == [True] * 2
    prompts = named(variants, "attend_prompts")
    assert all(variant["tensor_cores"] == ["wgmma.mma_async"] for variant in prompts)


def allowed_spill(variant):
    """Prefill attention with heads of 256 spills a few addresses, outside its loop over keys."""
    return 128 * (variant["name"] == "attend_prompts" and variant["constants"]["HEAD_SIZE"] == 256)


@pytest.mark.parametrize(
    "shape",
    [
        pytest.param(each, marks=[] if each == "qwen3.5-35b-a3b" else extended)
        for each in REAL_SHAPES
    ],
)
def test_each_family_serves_at_its_real_shape(shape):
    variants = compile_for("90", shape)
    assert [variant for variant in variants if variant["spilled"] > allowed_spill(variant)] == []
    assert all(each["copies_ahead"] and each["tensor_cores"] for each in named(variants, "attend_"))


@extended
@pytest.mark.parametrize("chip", SHARED_KIB)
def test_the_extreme_sizes_fit_in_every_type(chip):
    variants = compile_for(chip, "extremes")
    if chip == "90":
        assert [variant for variant in variants if variant["spilled"]] == []
    compile_for(chip, "other_types")


@extended
@pytest.mark.parametrize("chip", ["80", "89", "90", "100"])
def test_every_format_fits_without_spills(chip):
    variants = compile_for(chip, "every_format")
    assert [variant for variant in variants if variant["spilled"]] == []
    assert {variant["integer_conversions"] for variant in named(variants, "multiply_")} == {0}


@extended
@pytest.mark.parametrize("chip", ["80", "89"])
def test_the_widest_heads_fit_the_chips_with_least_shared_memory(chip):
    attention = named(compile_for(chip, "wide_heads"), "attend_")
    assert len(attention) == 7
    assert [variant["copies_ahead"] > 0 for variant in attention[2:]] == [True] * 5  # in 16 bits
