"""A failure's likely cause is chosen from the size, the sign and the position of its errors."""

import re

import numpy as np
import pytest

from ferrule.backends.array_device import numpy_type
from ferrule.conformance import run_conformance
from ferrule.conformance.check import Mismatch
from ferrule.conformance.compare import OP_TOLERANCE, require_close, require_equal
from ferrule.conformance.diagnosis.explain import explain
from tests.conformance.faults import NAME, plugins_with
from tests.conformance.vendor_bugs import BUGS


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[pytest.mark.slow] * (BUGS[n].profile == "full")) for n in BUGS],
)
def test_the_likely_cause_names_the_bug(name):
    bug = BUGS[name]
    plugins = plugins_with(bug.part)
    report = run_conformance(NAME, plugins=plugins, only=bug.check, profile=bug.profile)
    failure = report[bug.check].failure
    cause = failure.likely_cause.lower().partition("usual suspects")[0]
    assert re.search(bug.says, cause, re.I), report.summary()
    assert "looks like rounding" not in cause or re.search("rounding|truncat", bug.says)


def cause_of(actual, expected, tolerance=2e-5, **circumstances):
    with pytest.raises(Mismatch) as raised:
        require_close("result", actual, expected, tolerance)
    for name, value in circumstances.items():
        setattr(raised.value.circumstances, name, value)
    return explain(raised.value, "the check's own")


def changed(x, index, change):
    x = x.copy()
    x[index] = change(x[index])
    return x


X = np.random.default_rng(0).standard_normal((37, 100))
NOISE = np.random.default_rng(1).standard_normal(X.shape)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("actual", "says"),
    [
        (-X, "sign is flipped"),
        (2 * X, "added twice"),
        (X + 3, "3.* too high"),
        (X * (2 + NOISE[:, :1] / 2), "a factor for each row"),
        (X * (2 + NOISE[:1] / 2), "factor that depends only on the column"),
        (X + NOISE[:, :1], "amount that depends only on the row"),
        (X + NOISE[:1], "bias is lost"),
        (np.roll(X, 1, 0), "the row 1 before"),
        (np.roll(X, -1, 1), "1 column to the right"),
        (np.roll(X, 50, 1), "halves are swapped"),
        (X[:, np.arange(100) ^ 1], "swapped with their neighbours"),
        (X[:, NOISE[0].argsort()], "another order within each row"),
        (X[NOISE[:, 0].argsort()], "those of other rows"),
        (X.clip(-2, 2), "clipped at 2"),
        (X.clip(0), "ReLU"),
        (changed(X, np.s_[32:], lambda x: np.nan), "rows 32 to 36 of 37, past a multiple of 32"),
        (changed(X, np.s_[:, 96:], lambda x: 0), "columns 96 to 99 of 100.*zero.*tile edge"),
        (changed(X, np.s_[:, 32:], lambda x: 0), "first tile of 32 columns"),
        (changed(X, np.s_[:, -1], lambda x: 0), "ends one short"),
        (changed(X, np.s_[16:], lambda x: 0), "ends at 16 rows"),
        (changed(X, 0, lambda x: NOISE[0]), "row 0 of 37"),
        (changed(X, abs(X) > 2, lambda x: x / 3), "or more in size"),
        (changed(X, X < 0, lambda x: x * x + 1), "should be negative"),
        (NOISE, "unrelated to the right ones.*Usual suspects: the check's own"),
        (X + NOISE / 2, "fit no known pattern. Usual suspects: the check's own$"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_each_pattern_is_found_in_any_precision(actual, says, dtype):
    assert re.search(says, cause_of(actual.astype(numpy_type(dtype)), X, OP_TOLERANCE[dtype]))


def test_small_errors_in_a_few_rows_are_not_taken_for_rounding():
    assert "like rounding" in cause_of(X + NOISE / 500, X)
    assert "like rounding" not in cause_of(changed(X, np.s_[:2], lambda x: x + NOISE[:2] / 500), X)


def test_values_clipped_to_float16s_range_are_named():
    assert "clipped at 65,504" in cause_of((X * 3e4).clip(-65504, 65504), X * 3e4)


def test_any_arrays_can_be_analysed():
    rng = np.random.default_rng(0)
    kinds = "", "linear", "attention", "rope", "layer_norm", "rms_norm", "activate", "mlp"
    for _ in range(600):
        shape = rng.choice([1, 2, 3, 8, 20], rng.integers(1, 4))
        expected = rng.standard_normal(shape) * rng.choice([0, 1e-9, 1, 1, 1e6], (*shape[:-1], 1))
        junk = rng.choice([0, np.nan, np.inf, 1e30, 1, 1e-3]) * rng.standard_normal(shape)
        where = rng.random(shape ** rng.integers(2, size=len(shape))) < rng.random()
        actual = np.where(where, expected * rng.choice([0, 1, 1, 1.001, -1]) + junk, expected)
        if not np.all(abs(actual - expected) <= 1e-4 * abs(expected).max()):
            cause = cause_of(
                actual, expected, kind=rng.choice(kinds), head_size=rng.choice([1, 2, 4])
            )
            assert "could not be analysed" not in cause


def test_integers_that_are_off_by_one_are_named():
    with pytest.raises(Mismatch) as raised:
        require_equal("ids", np.arange(9, dtype=np.int32) ** 2 + 1, np.arange(9) ** 2)
    assert "are 1 too high" in explain(raised.value, "")
