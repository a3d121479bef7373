"""Collectives are tried on four ranks where those start. This module is the ranks' plugin too."""

import sys

import pytest

from ferrule.backends.portable.backend import PortableBackend
from ferrule.backends.sdk import Plugins, hookimpl
from ferrule.backends.sdk_torch import HostCollectives
from ferrule.conformance import run_conformance

pytestmark = pytest.mark.extended


class SumsFromItsOwnRank(HostCollectives):
    def all_reduce(self, x):
        parts = self._gather_parts(x.contiguous())
        return sum(parts[self.rank :] + parts[: self.rank])


class Unordered(PortableBackend):
    name = "unordered"

    def create_collectives(self, device):
        return SumsFromItsOwnRank(self.placement)


class TwoDevices(PortableBackend):
    name = "two-devices"

    def create_device(self, rank):
        return super().create_device([0, 1][rank])


@hookimpl
def ferrule_register_backends():
    return [Unordered, TwoDevices]


def run(device):
    plugins = Plugins.discover()
    plugins.add("ranks", sys.modules[__name__])
    return run_conformance(device, plugins=plugins, only="collectives.all-reduce")


def test_a_sum_whose_order_depends_on_the_rank_is_caught():
    (failed,) = run("unordered").failures
    assert failed.failure.case.startswith("4 ranks")
    assert failed.failure.expected.startswith("as in rank 0")


def test_a_machine_with_two_devices_passes_and_says_so():
    report = run("two-devices")
    assert report.passed, report.summary()
    assert "4 ranks did not start" in report["collectives.all-reduce"].detail
