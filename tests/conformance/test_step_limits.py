"""The suite gives an op no more rows than the backend's step limits allow."""

import pytest

from ferrule.backends.portable.ops import PortableAdd
from ferrule.backends.portable.sampler import PortableSampler
from ferrule.conformance import Status, run_conformance
from tests.conformance.broken_layers import WithSmallSteps
from tests.conformance.faults import NAME, plugins_with

pytestmark = pytest.mark.slow


class AddOf32Rows(PortableAdd):
    def __call__(self, x, y):
        assert len(x) <= 32
        return super().__call__(x, y)


class SamplerOf4Rows(PortableSampler):
    def __call__(self, logits, rows, state):
        assert len(logits) <= 4
        return super().__call__(logits, rows, state)


class WithStaticRows(WithSmallSteps):
    own_ops = AddOf32Rows, SamplerOf4Rows


@pytest.mark.parametrize(
    ("check", "profile"),
    [("ops.add", "full"), ("ops.greedy", "small"), ("ops.sampler-batches", "small")],
)
def test_an_op_that_is_sized_by_the_step_limits_passes(check, profile):
    plugins = plugins_with(WithStaticRows)
    report = run_conformance(NAME, plugins=plugins, profile=profile, only=check)
    assert report[check].status is Status.PASSED, report.summary()
