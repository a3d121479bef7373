"""The suite passes correct ops that rely on how the runner calls them."""

import pytest

from ferrule.backends.portable.ops import PortableAdd
from ferrule.backends.portable.optional import PortablePackedAttention
from ferrule.backends.portable.sampler import PortableSampler
from ferrule.conformance import Status, run_conformance
from tests.conformance.broken_layers import WithSmallSteps
from tests.conformance.broken_recurrent import ClaimsInvariance
from tests.conformance.faults import NAME, SoundBackend, plugins_with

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


class RefillsOneBuffer(PortablePackedAttention):
    def prepare(self, query_starts, shape):
        meta = super().prepare(query_starts, shape)
        buffer = vars(self).setdefault("buffers", {}).setdefault(shape, meta)
        buffer[:] = meta
        return buffer


class WithStagingBuffer(SoundBackend):
    own_ops = (RefillsOneBuffer,)


def test_an_op_whose_prepare_refills_one_buffer_passes():
    plugins, check = plugins_with(WithStagingBuffer), "ops.packed-attention"
    report = run_conformance(NAME, plugins=plugins, profile="small", only=check)
    assert report[check].status is Status.PASSED, report.summary()


def test_a_claim_of_batch_invariance_does_not_extend_to_portable_ops():
    only = ["ops.batch-invariance", "engine.granite-hybrid.batch-invariance"]
    report = run_conformance(NAME, plugins=plugins_with(ClaimsInvariance), only=only)
    assert [result.status for result in report.results] == [Status.NOT_CLAIMED] * 2
