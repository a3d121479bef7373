"""Every kernel builds for each chip and fits it, and its code is what the design counts on."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from ferrule.backends.cuda import kernels

pytestmark = pytest.mark.slow

SHARED_KIB = {"80": 163, "89": 99, "90": 227, "100": 227, "gfx942": 64}
SOURCE = "".join(path.read_text() for path in Path(kernels.__file__).parent.glob("*.py"))
KERNELS = set(re.findall(r"^def (\w+)\([^)]*\) -> None", SOURCE, re.M)) - {"await_inputs"}
KERNELS = {name for name in KERNELS if not name.startswith("_")}


def compile_for(chip, *cases):
    command = [sys.executable, "-m", "tests.backends.cuda.compile_only", chip, *cases]
    output = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"}, text=True)
    variants = list(map(json.loads, output.splitlines()))
    assert [v for v in variants if v["shared"] > 1024 * SHARED_KIB[chip]] == []
    return variants


def named(variants, *prefixes):
    return [variant for variant in variants if variant["name"].startswith(prefixes)]


@pytest.mark.parametrize("chip", SHARED_KIB)
def test_every_kernel(chip):
    variants = compile_for(chip, "attention", "products", "others")
    assert {variant["name"] for variant in variants} == KERNELS
    products = named(variants, "attend_", "multiply_groups", "multiply_int8")
    assert all(variant["tensor_cores"] for variant in products)
    if chip != "gfx942":
        assert [variant for variant in products if not variant["copies_ahead"]] == []
        # One wait, before any load, store, branch or return.
        assert {tuple(variant["waits"]) for variant in variants} == {(0,) * (int(chip) >= 90)}
    if chip in ("89", "90"):
        assert [variant for variant in variants if variant["spilled"]] == []


def test_real_shapes_serve_with_what_warmup_compiled():
    variants = compile_for("90", "llama-3.1-8b", "qwen3-0.6b", "eager-int8")
    assert [variant for variant in variants if variant["spilled"]] == []
    assert [variant["copies_ahead"] > 0 for variant in named(variants, "attend_")] == [True] * 6
    prompts = named(variants, "attend_prompts")
    assert all(variant["tensor_cores"] == ["wgmma.mma_async"] for variant in prompts)


@pytest.mark.parametrize("chip", ["80", "89"])
def test_the_widest_heads_fit_the_chips_with_least_shared_memory(chip):
    attention = named(compile_for(chip, "corners"), "attend_")
    assert len(attention) == 7
    assert [variant["copies_ahead"] > 0 for variant in attention[2:]] == [True] * 5  # in 16 bits
