"""Measures the GPU's copy bandwidth, and profiles a step's time by kernel."""

from collections import Counter
from collections.abc import Callable
from functools import partial

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from ci.gpu.context import StepContext, report
from ferrule.backends.cuda.device import CudaDevice
from ferrule.backends.cuda.timing import seconds_on_device

_LAUNCH_GAP_MICROSECONDS = 5
"""The longest gap between kernels that does not count as idle. A graph's gaps are shorter."""


def copy_bandwidth(device: CudaDevice, context: StepContext) -> float:
    """Returns the bytes read plus the bytes written in a second of copying on the device."""
    num_bytes = context.pick(2**32, 2**20)
    source, target = device.zeros((2, num_bytes // 8), "float32").fill_(1)
    # In a graph, `copy_` goes to the copy engine, which is slower than a kernel.
    copy = partial(torch.neg, source, out=target)
    return num_bytes / seconds_on_device(device, copy, context.repeats)


def report_profile(name: str, device: CudaDevice, work: Callable[[], object], steps: int) -> None:
    """Profiles `work`, and reports its idle time and each kernel's time for one step.

    With PDL a kernel starts early and waits, so each is counted from the end of the one before.
    """
    activity = device.torch_device.type.upper()
    with profile(activities=[getattr(ProfilerActivity, activity)]) as trace:
        work()
    events = [each for each in trace.events() if each.device_type == getattr(DeviceType, activity)]
    spans = sorted((each.time_range.end, each.time_range.start, each.name) for each in events)
    microseconds: Counter[str] = Counter()
    first = busy_until = spans[0][1]
    for end, start, kernel in spans:
        if start - busy_until > _LAUNCH_GAP_MICROSECONDS:
            microseconds["idle"] += start - busy_until
            busy_until = start
        microseconds[kernel[:60]] += end - busy_until
        busy_until = end
    report(f"{name}, idle share", microseconds["idle"] / (busy_until - first), at_most=0.03)
    each_step = {kernel: round(total / steps, 1) for kernel, total in microseconds.most_common(16)}
    report(f"{name}, microseconds a step by kernel", each_step)
