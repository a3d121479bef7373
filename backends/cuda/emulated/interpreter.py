"""Patches Triton's interpreter to match the compiler. No other module may patch a library.

Unpatched, the interpreter holds bfloat16 as uint16, computes on those bits and truncates when it
casts. It gets some casts of FP8 wrong, has no TF32 and no dependent launch, and spends most of its
time on set-up and checks.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np
import triton.language as tl
from triton.runtime import interpreter


@cache
def patch_interpreter() -> None:
    _add_bfloat16(interpreter.interpreter_builder)
    _fix_fp8_decoding(interpreter.interpreter_builder)
    _add_tf32(interpreter.interpreter_builder)
    # Programs run one after another, so each launch has already waited for the last.
    tl.extra.cuda.gdc_wait = tl.extra.cuda.gdc_launch_dependents = lambda: None
    _skip_repeated_work(interpreter.interpreter_builder)


def _to_float32(value: Any) -> Any:
    if not value.dtype.scalar.is_bf16():
        return value
    floats = value.data.view(ml_dtypes.bfloat16).astype(np.float32)
    return interpreter.TensorHandle(floats, tl.float32)


def _to_bfloat16(value: Any) -> Any:
    bits = value.data.astype(ml_dtypes.bfloat16).view(np.uint16)
    return interpreter.TensorHandle(bits, tl.bfloat16)


def _add_bfloat16(builder: Any) -> None:
    cast, binary, dot = builder.cast_impl, builder.binary_op, builder.create_dot

    def cast_impl(value: Any, target: Any) -> Any:
        value = _to_float32(value)
        return _to_bfloat16(value) if target.scalar.is_bf16() else cast(value, target)

    def binary_op(left: Any, right: Any, function: Callable[..., Any]) -> Any:
        result = binary(_to_float32(left), _to_float32(right), function)
        is_rounded = left.dtype.scalar.is_bf16() and result.data.dtype != bool
        return _to_bfloat16(result) if is_rounded else result

    builder.cast_impl, builder.binary_op = cast_impl, binary_op
    builder.create_dot = lambda left, right, *rest: dot(
        _to_float32(left), _to_float32(right), *rest
    )
    builder.get_bf16 = lambda value: _to_bfloat16(builder.get_fp32(value))


def _add_tf32(builder: Any) -> None:
    dot = builder.create_dot

    def truncated(value: Any) -> Any:
        if not value.dtype.scalar.is_fp32():
            return value
        bits = value.data.view(np.uint32) & 0xFFFFE000
        return interpreter.TensorHandle(bits.view(np.float32), tl.float32)

    def create_dot(left: Any, right: Any, acc: Any, precision: Any, *rest: Any) -> Any:
        if precision.name == "TF32":
            left, right = truncated(left), truncated(right)
        return dot(left, right, acc, precision, *rest)

    builder.create_dot = create_dot


def _fix_fp8_decoding(builder: Any) -> None:
    convert = builder.create_fp_to_fp

    def create_fp_to_fp(value: Any, target: Any, rounding: Any) -> Any:
        if not value.dtype.scalar.is_fp8e4nv():
            return convert(value, target, rounding)
        floats = value.data.view(ml_dtypes.float8_e4m3fn).astype(np.float32)
        return builder.cast_impl(interpreter.TensorHandle(floats, tl.float32), target)

    builder.create_fp_to_fp = create_fp_to_fp


def _skip_repeated_work(builder: Any) -> None:
    # Each launch and each call between kernels swaps all of `tl` for its interpreted form.
    patch_language, patched_modules = interpreter._patch_lang, set()

    def patch_once(function: Callable[..., Any]) -> Any:
        if function.__module__ not in patched_modules:
            patched_modules.add(function.__module__)
            patch_language(function)
        return interpreter._LangPatchScope()  # with nothing to undo

    interpreter._patch_lang = patch_once
    # Its overflow test is computed for each integer operation, and used only in debug builds.
    builder.options = replace(builder.options, sanitize_overflow=False)
    numpy_type = cache(interpreter._get_np_dtype)
    interpreter._get_np_dtype = lambda dtype: numpy_type(
        tl.uint64 if dtype.scalar.is_ptr() else dtype.scalar
    )
