"""Tests CUDA copies and graphs, and that the emulator is as strict as a real GPU."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from ferrule.backends import sdk
from ferrule.backends.cuda.device import pad_uninitialized
from ferrule.backends.cuda.graphs import CudaCapturer
from ferrule.backends.cuda.kernels.rowwise import fill_tokens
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


def test_only_the_filled_start_of_a_large_input_is_uploaded(device, monkeypatch):
    copy_in, sizes = device.runtime.copy_in, []
    monkeypatch.setattr(
        device.runtime, "copy_in", lambda *two: sizes.append(len(two[1])) or copy_in(*two)
    )
    first, second = (pad_uninitialized(np.arange(n, dtype=np.int32), 10**5) for n in (9, 5))
    landed = device.download(device.upload((first, numbers(1), second, numbers(7)))).wait()
    assert [len(array) for array in landed] == [10**5, 4, 10**5, 4]
    np.testing.assert_equal((landed[0][:9], landed[2][:5]), (np.arange(9), np.arange(5)))
    np.testing.assert_equal(landed[1::2], (numbers(1), numbers(7)))
    assert sizes == [16 + 16 + 48, 32]


@triton.jit
def in_bfloat16(out, wide, SIZE: tl.constexpr):
    index = tl.arange(0, SIZE)
    x = tl.load(wide + index).to(tl.bfloat16)
    tl.store(out + index, x)
    tl.store(out + SIZE + index, x * x)
    square = x.reshape(16, 16)
    tl.store(out + 2 * SIZE + index, tl.dot(square, square).reshape(SIZE))


def test_bfloat16_rounds_as_torch_does(device):
    wide = torch.randn(256, generator=torch.Generator().manual_seed(0))
    wide[:2] = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8])  # ties, which go to the even neighbour
    out, x = device.zeros((3, 256), "float32"), wide.bfloat16()
    device.runtime.launch(in_bfloat16, (1,), out, device.store(wide.numpy(), "float32"), SIZE=256)
    assert out[:2].cpu().equal(torch.stack([x, x * x]).float())
    square = x.float().view(16, 16)
    torch.testing.assert_close(out[2].cpu().view(16, 16), square @ square)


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
        lambda device, x: device.runtime.launch(
            fill_tokens, (1,), x, x, x, 4, WIDTH=8, USE_PDL=False
        ),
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
