"""A backend's legal block sizes decide which `--block-size` is refused, and the default."""

import pytest

from ferrule.core.contract.backend import Capabilities, Defaults
from ferrule.core.errors import BackendError, ConfigError
from tests.support.device_free import DeviceFreeBackend, device_free_config


def block_size(legal, default=16, **options):
    class Picky(DeviceFreeBackend):
        def capabilities(self):
            return Capabilities(block_sizes=legal)

        def defaults(self):
            return Defaults(block_size=default)

    return Picky(device_free_config(**options)).settings.block_size


@pytest.mark.parametrize(
    ("legal", "default", "expected"),
    [
        ((8, 16, 32), 16, 16),
        ((128, 64, 8), 16, 64),
        ((4, 8, 1), 16, 8),
        (range(256, 4097, 256), 16, 256),
        (range(16, 1025, 16), 40, 48),
    ],
)
def test_an_unset_size_is_always_legal(legal, default, expected):
    assert block_size(legal, default) == expected


@pytest.mark.parametrize(
    ("legal", "named"),
    [
        ((128, 64), "64, 128"),
        (range(16, 1025, 16), "multiples of 16 up to 1024"),
        (range(32, 1025, 16), r"32, 48, 64 \.\.\. 1024"),
        (range(32, 65, 32), "32, 64"),
    ],
)
def test_an_illegal_size_is_refused_with_the_legal_ones(legal, named):
    assert block_size(legal, block_size=64) == 64
    with pytest.raises(ConfigError, match=f"--block-size 24: device '.*' supports {named}$"):
        block_size(legal, block_size=24)


def test_a_backend_with_no_legal_size_is_named():
    with pytest.raises(BackendError, match="'device-free' declares no block size"):
        block_size(())
