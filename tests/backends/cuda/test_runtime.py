"""Copies and graphs, and that the emulated GPU is as strict as a real one."""

import numpy as np
import pytest
import torch

from ferrule.backends import sdk
from ferrule.backends.cuda.graphs import CudaCapturer
from ferrule.backends.cuda.kernels.rows import fill_tokens
from tests.backends.cuda.conftest import EMULATED

emulated_only = pytest.mark.skipif(not EMULATED, reason="a real GPU's answer is undefined")
KEY = sdk.GraphKey("test", 4)


def numbers(start):
    return np.arange(start, start + 4, dtype=np.float32)


def test_copies_under_way_keep_their_own_values(device):
    downloads = []
    for step in range(5):
        tree = {"ids": np.full((3, 1), step, np.int32), "more": (None, numbers(step))}
        uploaded = device.upload(tree)
        assert all(leaf.data_ptr() % 16 == 0 for leaf in sdk.leaves(uploaded))
        downloads.append((tree, device.download(uploaded)))
        sdk.map_leaves(lambda leaf: leaf.fill_(-1), uploaded)
    for tree, download in reversed(downloads):
        np.testing.assert_equal(download.wait(), tree)


def test_steady_steps_pin_no_more_memory(device, monkeypatch):
    device.download(device.upload(numbers(0))).wait()
    monkeypatch.setattr(device.runtime, "pinned", None)
    for step in range(5):
        assert device.download(device.upload(numbers(step))).wait()[0] == step


def test_a_graph_freezes_scalars_and_keeps_its_outputs_from_other_graphs(device):
    capturer, factor, state = CudaCapturer(device, 16), [2], device.zeros((4,), "float32")

    def function(params, state, x):
        return x * factor[0] + 1, state.add_(x)

    first = capturer.capture(KEY, function, None, state, device.upload(numbers(0) * 0))
    factor[0] = 3
    second = capturer.capture(KEY, function, None, state, device.upload(numbers(0) * 0))
    kept, _ = first.run(None, state, device.upload(numbers(1)), 4)
    later, _ = second.run(None, state, device.upload(numbers(5)), 4)
    assert kept.tolist() == [3, 5, 7, 9]
    assert later.tolist() == [16, 19, 22, 25]
    assert state.tolist() == [6, 8, 10, 12]


def test_capturing_runs_nothing(device):
    counter = device.zeros((1,), "int32")
    replay = device.runtime.create_graph_pool().capture(lambda: counter.add_(1))
    assert counter.item() == 0
    replay()
    assert counter.item() == 1


@emulated_only
@pytest.mark.parametrize(
    "action",
    [
        lambda device, x: x[0].item(),
        lambda device, x: bool(x.any()),
        lambda device, x: x.tolist(),
        lambda device, x: x.numpy(),
        lambda device, x: x.cpu(),
        lambda device, x: x.nonzero(),
        lambda device, x: x[x > 0],
        lambda device, x: x + torch.tensor([1, 2, 3, 4]),
        lambda device, x: device.runtime.copy_in(x, x),
        lambda device, x: device.runtime.copy_out(x, x),
        lambda device, x: device.memory(),
        lambda device, x: device.runtime.launch(fill_tokens, (1,), x, x, x, 4, WIDTH=8),
    ],
)
def test_capture_refuses_host_round_trips_and_compiling(device, action):
    x = device.zeros((4,), "int32")
    with pytest.raises(sdk.BackendError, match="not allowed while a CUDA graph"):
        device.runtime.create_graph_pool().capture(lambda: action(device, x))


@emulated_only
def test_memory_from_the_graph_pool_does_not_last(device):
    x, kept = device.upload(numbers(0)), []
    device.runtime.create_graph_pool().capture(lambda: kept.append(x + 1))()
    assert kept[0].isnan().all()


@emulated_only
def test_a_reused_staging_buffer_shows(device):
    runtime = device.runtime
    staging, target = runtime.pinned(4), runtime.empty((4,), torch.uint8)
    uploaded = runtime.copy_in(target, staging)
    staging.zero_()
    with pytest.raises(sdk.BackendError, match="rewritten while its upload was pending"):
        uploaded.synchronize()

    downloaded = runtime.copy_out(staging, target)
    target.fill_(7)
    assert (downloaded.query(), staging.tolist()) == (False, [0] * 4)
    downloaded.synchronize()
    assert staging.tolist() == [7] * 4
