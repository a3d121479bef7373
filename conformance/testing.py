"""Runs the suite as pytest tests in a plugin's own test folder. Needs `ferrule[conformance]`."""

from collections.abc import Iterator, Mapping
from typing import Any

import pytest

from ferrule.conformance import own_ops
from ferrule.conformance.report import Status
from ferrule.conformance.suite import Patterns, Suite, check_names
from ferrule.core.plugins import Plugins


def conformance_tests(
    device: str,
    *,
    backend_options: Mapping[str, Any] | None = None,
    attention_backend: str | None = None,
    profile: str = "full",
    only: Patterns = None,
    plugins: Plugins | None = None,
    model: str | None = None,
    dtype: str | None = None,
) -> type:
    """Returns a class with a test for each check: `TestConformance = conformance_tests("mine")`.

    A check that is not claimed, not applicable or not run is skipped, with the reason. The last
    test requires that the backend's own ops ran. Alone, it runs the checks that it needs.
    """
    names = dict.fromkeys([*check_names(only, with_model=model is not None), own_ops.NAME])

    class Conformance:
        @pytest.fixture(scope="class")
        @classmethod
        def suite(cls) -> Iterator[Suite]:
            with Suite(
                device,
                backend_options=backend_options,
                attention_backend=attention_backend,
                profile=profile,
                plugins=plugins,
                model=model,
                dtype=dtype,
            ) as opened:
                yield opened

        @pytest.mark.parametrize("name", list(names))
        def test_check(self, suite: Suite, name: str) -> None:
            result = suite.run_check(name, only)
            if result.status is Status.FAILED:
                pytest.fail(result.explain(), pytrace=False)
            if result.status is not Status.PASSED:
                pytest.skip(f"{result.status}: {result.detail}")

    return Conformance
