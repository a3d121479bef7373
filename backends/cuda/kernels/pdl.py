"""Programmatic dependent launch (PDL), which sm_90 and later chips have."""

import triton
import triton.language as tl


@triton.jit
def pdl_wait(USE_PDL: tl.constexpr) -> None:
    """Waits for the previous kernel's results, and lets the next kernel start its set-up.

    Every kernel calls this before it touches memory, and never in a loop (triton#11905). With PDL a
    kernel may start while the one before it still runs. Each of its programs must wait, even one
    with no work, or the kernel after it could overtake both.
    """
    if USE_PDL:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
