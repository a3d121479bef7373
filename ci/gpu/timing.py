"""The card's copy bandwidth, and where a step's time goes."""

from collections import Counter
from collections.abc import Callable

from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from ci.gpu.scale import Scale, report
from ferrule.backends.cuda.device import CudaDevice
from ferrule.backends.cuda.timing import seconds_on_device

_LAUNCH_GAP_MICROSECONDS = 5
"""Kernels of one graph follow each other more closely than this."""


def copy_bandwidth(device: CudaDevice, scale: Scale) -> float:
    """Bytes read plus bytes written, each second."""
    num_bytes = scale.pick(2**32, 2**20)
    source, target = device.zeros((2, num_bytes // 8), "float32").fill_(1)
    return num_bytes / seconds_on_device(device, lambda: target.copy_(source), scale.repeats)


def report_profile(name: str, device: CudaDevice, work: Callable[[], object], steps: int) -> None:
    """A dependent kernel starts early and waits, so each counts from when the last one ended."""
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
