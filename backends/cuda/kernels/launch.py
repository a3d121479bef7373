"""Programmatic dependent launch, which sm_90 and later chips have."""

import triton
import triton.language as tl


@triton.jit
def await_inputs(DEPENDENT: tl.constexpr) -> None:
    """Every kernel calls this before it touches memory, and never in a loop (triton#11905).

    A DEPENDENT kernel may start while the one before it still runs. Each of its programs must wait,
    even one with no work, or the kernel after it could overtake both.
    """
    if DEPENDENT:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
