"""Times work on the GPU by replaying a graph, which keeps the host's time out of the result."""

from collections.abc import Callable
from time import perf_counter

from ferrule.backends.cuda.device import CudaDevice


def seconds_on_device(device: CudaDevice, work: Callable[[], object], repeats: int) -> float:
    """Times one run of `work`, from the best of three replays of a graph that repeats it."""
    pool, marker = device.runtime.create_graph_pool(), device.zeros((1,), "int32")
    pool.warm_up(work)
    replay = pool.capture(lambda: [work() is None for _ in range(repeats)])
    times = []
    for _ in range(3):
        device.download(marker).wait()
        start = perf_counter()
        replay()
        device.download(marker).wait()
        times.append((perf_counter() - start) / repeats)
    return min(times)
