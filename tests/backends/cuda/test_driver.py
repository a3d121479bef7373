"""Tests the real driver's bookkeeping of streams, graphs and memory, on a mock `torch.cuda`."""

import gc
import weakref
from contextlib import nullcontext
from itertools import count, cycle
from types import SimpleNamespace

import pytest
import torch

from ferrule.backends.cuda import driver

MIB = 2**20


class FakeCuda:
    """A mock of `torch.cuda`, in which every call raises once `error` is set."""

    def __init__(self):
        self.error, self.pinned, self.graphs = None, set(), []
        self.free, self.held = 900 * MIB, 0
        self._streams = {0: cycle(range(1, 33)), -1: count(100)}

    def __getattr__(self, name):
        return self.call

    def call(self, *_, **__):
        if self.error:
            raise RuntimeError(self.error)

    def device_count(self):
        return 1

    def get_device_properties(self, index):
        sizes = {"total_memory": 2**30, "multi_processor_count": 132, "L2_cache_size": MIB}
        return SimpleNamespace(name="H100", major=9, minor=0, **sizes)

    def Stream(self, device=None, priority=0):
        handle = next(self._streams[priority])
        return SimpleNamespace(cuda_stream=handle, wait_stream=self.call, query=self.call)

    def current_stream(self):
        return SimpleNamespace(wait_stream=self.call)

    def stream(self, stream):
        self.current = stream.cuda_stream
        return nullcontext()

    def CUDAGraph(self):
        graph = type(
            "Graph", (), dict.fromkeys(["capture_begin", "capture_end", "replay"], self.call)
        )()
        self.graphs.append(weakref.ref(graph))
        return graph

    def cudart(self):
        return SimpleNamespace(
            cudaHostRegister=lambda address, size, flags: self.pinned.add(address),
            cudaHostUnregister=self.pinned.remove,
        )

    def mem_get_info(self, device):
        return self.free, 1024 * MIB

    def memory_allocated(self, device):
        return self.held

    max_memory_allocated = memory_allocated


@pytest.fixture
def cuda(monkeypatch):
    fake = FakeCuda()
    monkeypatch.setattr(driver, "torch", SimpleNamespace(**vars(torch) | {"cuda": fake}))
    monkeypatch.setattr(driver, "_driver_version", lambda: 13000)
    return fake


def test_no_graph_dies_before_the_others_of_its_pool(cuda):
    pool = driver.DriverRuntime(0).create_graph_pool()
    pool.capture(list)
    with pytest.raises(ZeroDivisionError):
        pool.capture(lambda: 1 / 0)
    replay = pool.capture(list)
    del pool
    gc.collect()
    assert [graph() is not None for graph in cuda.graphs] == [True] * 3
    del replay
    assert [graph() for graph in cuda.graphs] == [None] * 3


def test_a_throwaway_graph_never_shares_a_stream_with_one_in_use(cuda):
    runtime = driver.DriverRuntime(0)
    serving = runtime.create_graph_pool()
    taken = serving.warm_up(lambda: cuda.current)
    others = {runtime.create_graph_pool().warm_up(lambda: cuda.current) for _ in range(70)}
    assert (taken in others, len(others)) == (False, 31)


def test_memory_that_is_not_torchs_is_counted_from_the_start(cuda):
    runtime = driver.DriverRuntime(0)
    cuda.free, cuda.held = 600 * MIB, 200 * MIB
    assert runtime.memory().overhead == 100 * MIB


def test_after_a_fault_it_says_so_and_still_closes(cuda):
    runtime = driver.DriverRuntime(0)
    assert (runtime.pinned(MIB).data_ptr() in cuda.pinned, runtime.fault()) == (True, None)
    cuda.error = "CUDA error: an illegal memory access was encountered\nSearch for ..."
    assert runtime.fault() == "CUDA error: an illegal memory access was encountered"
    runtime.close()
    runtime.close()
    assert cuda.pinned == set()


def test_a_driver_that_is_never_closed_unpins_its_memory(cuda):
    driver.DriverRuntime(0).pinned(MIB)
    assert cuda.pinned == set()
