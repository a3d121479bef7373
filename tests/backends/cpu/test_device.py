"""Tests that the CPU device reuses its upload tensors, and that its downloads are copies."""

import weakref
from contextlib import closing

import numpy as np
import pytest

from ferrule.backends.cpu.device import CpuDevice
from ferrule.backends.cpu.library import Library, usable_instruction_sets


@pytest.fixture
def device():
    with closing(CpuDevice(Library(usable_instruction_sets()[0], 1))) as device:
        yield device


def test_an_upload_reuses_the_last_ones_tensors_and_changes_nothing_else(device):
    source = np.array([1, 2], np.int32)
    first = device.upload(source)
    download = device.download(first)
    assert device.upload(np.array([3, 4], np.int32)) is first
    assert first.tolist() == [3, 4]
    assert source.tolist() == download.wait().tolist() == [1, 2]


@pytest.mark.parametrize("other", [np.array([3], np.int32), np.array([0.5, 4], np.float32)])
def test_an_upload_of_another_shape_or_type_gets_a_tensor_of_its_own(device, other):
    first = weakref.ref(device.upload(np.array([1, 2], np.int32)))
    np.testing.assert_array_equal(device.upload(other).numpy(), other, strict=True)
    assert first() is None
