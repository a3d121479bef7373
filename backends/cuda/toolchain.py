"""Checks what Triton needs to build its launcher: a C compiler, `Python.h` and libcuda."""

import os
import shutil
import sysconfig
from importlib.util import find_spec
from pathlib import Path
from subprocess import SubprocessError


def interpreter_is_on() -> bool:
    """Whether Triton interprets kernels. It decides on import, for the whole process."""
    import triton

    return not isinstance(triton.language.zeros, triton.runtime.JITFunction)


def missing_triton_requirements() -> list[str]:
    """Returns the reasons why Triton cannot run kernels on a GPU here, or an empty list."""
    if find_spec("triton") is None:
        return ["Triton is not installed"]
    if interpreter_is_on():
        return ["TRITON_INTERPRET is set, which runs kernels on the CPU"]
    from triton.backends.nvidia.driver import libcuda_dirs

    missing = []
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        missing.append(f"Triton needs a C compiler ({' or '.join(compilers)}) for its launcher")
    header = Path(sysconfig.get_path("include", "posix_prefix"), "Python.h")
    if not header.exists():
        missing.append(f"Triton needs {header}: install Python's headers, such as python3-dev")
    try:
        libcuda_dirs()
    except (AssertionError, OSError, SubprocessError):
        missing.append(
            "Triton cannot find libcuda.so.1: run ldconfig, or name its folder in "
            "TRITON_LIBCUDA_PATH"
        )
    return missing
