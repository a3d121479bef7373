"""Times work on the device, with the host kept out of the figure."""

from collections.abc import Callable
from time import perf_counter

from ferrule.backends.cuda.device import CudaDevice


def seconds_on_device(device: CudaDevice, work: Callable[[], object], repeats: int) -> float:
    """For one run of `work`, from the best of three replays of a graph that repeats it."""
    pool, marker = device.runtime.create_graph_pool(), device.zeros((1,), "int32")
    pool.rehearse(work)
    replay = pool.capture(lambda: [work() is None for _ in range(repeats)])
    times = []
    for _ in range(3):
        device.download(marker).wait()
        began = perf_counter()
        replay()
        device.download(marker).wait()
        times.append((perf_counter() - began) / repeats)
    return min(times)
