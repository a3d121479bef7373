"""Chooses checks, runs them in order and records how each ended."""

import platform
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from importlib.metadata import version
from time import perf_counter
from typing import Any, Self

from ferrule.conformance import own_ops
from ferrule.conformance.backend_under_test import BackendUnderTest
from ferrule.conformance.check import Check, Failure, Mismatch, NotApplicable, NotClaimed, NotRun
from ferrule.conformance.diagnosis.explain import explain
from ferrule.conformance.op_usage import without_fallback_warnings
from ferrule.conformance.profile import profile_named
from ferrule.conformance.real_models import serving_fallbacks
from ferrule.conformance.report import OpResult, Report, Result, Status
from ferrule.conformance.tiers import CHECKPOINT_TIER, CHECKS
from ferrule.core.contract.backend import CONTRACT_VERSION
from ferrule.core.errors import ConfigError, InterfaceError
from ferrule.core.plugins import Plugins

_COMPLETE_CLASSES = "packaging.complete-classes"

Patterns = str | Sequence[str] | None


def check_names(only: Patterns = None, *, with_model: bool = False) -> list[str]:
    """Returns the names of the checks to run, in order. A pattern is a glob or a dotted prefix."""
    names = [name for name, check in CHECKS.items() if with_model or check.tier != CHECKPOINT_TIER]
    names.append(own_ops.NAME)
    if not only:
        return names
    chosen: set[str] = set()
    for pattern in [only] if isinstance(only, str) else only:
        found = {n for n in names if fnmatchcase(n, pattern) or fnmatchcase(n, f"{pattern}.*")}
        if not found:
            tiers = ", ".join(dict.fromkeys(name.partition(".")[0] for name in names))
            more = "" if with_model else f" (give --model for {CHECKPOINT_TIER})"
            raise ConfigError(f"--only {pattern!r} matches no check; the tiers are {tiers}{more}")
        chosen |= found
    return [name for name in names if name in chosen]


class Suite:
    """Runs checks on one backend, one at a time. Close it, or use it in a `with` block."""

    def __init__(
        self,
        device: str,
        *,
        backend_options: Mapping[str, Any] | None = None,
        attention_backend: str | None = None,
        profile: str = "full",
        plugins: Plugins | None = None,
        model: str | None = None,
        dtype: str | None = None,
    ) -> None:
        self._target = BackendUnderTest(
            device,
            plugins or Plugins.discover(),
            profile_named(profile),
            backend_options=dict(backend_options or {}),
            attention_backend=attention_backend,
            model=model,
            dtype=dtype,
        )
        self._results: dict[str, Result] = {}
        self._ops: tuple[OpResult, ...] = ()

    def run(
        self,
        only: Patterns = None,
        *,
        on_start: Callable[[str], None] = lambda name: None,
        on_result: Callable[[Result], None] = lambda result: None,
    ) -> Report:
        """Runs the chosen checks. The check of own ops always runs, and is listed if it fails."""
        target, results = self._target, []
        names = check_names(only, with_model=target.real_config is not None)
        if target.incomplete:  # every check would fail alike
            names = [_COMPLETE_CLASSES]
        for name in names:
            on_start(name)
            results.append(self.run_check(name, only))
            on_result(results[-1])
        is_unlisted = own_ops.NAME not in names and not target.incomplete
        if is_unlisted and (last := self.run_check(own_ops.NAME, only)).failure:
            on_start(last.name)
            results.append(last)
            on_result(last)
        precision = target.precision(target.main_dtype)
        run = {
            "profile": target.profile.name,
            "dtype": target.main_dtype,
            "precision": precision and precision.describe(),
            "op_dtypes": target.swept_dtypes,
            "claimed_dtypes": target.dtypes,
            "only": [only] if isinstance(only, str) else list(only or ()),
            "backend_options": target.backend_options,
            "attention_backend": target.attention_backend,
            "model": target.real_config and target.real_config.model,
            "ferrule": version("ferrule"),
            "contract_version": CONTRACT_VERSION,
            "python": platform.python_version(),
            "platform": platform.platform(),
        }
        fallbacks = {kind: list(names) for kind, names in target.usage.fallbacks.items()}
        is_sound = not any(result.failure for result in results)
        serving = serving_fallbacks(target) if self._ops and is_sound else {}
        return Report(target.device, run, tuple(results), self._ops, fallbacks, serving)

    def run_check(self, name: str, only: Patterns = None) -> Result:
        """Runs one check. `only` tells the check of own ops which checks the whole run has."""
        if name != own_ops.NAME:
            self._results[name] = self._attempt(CHECKS[name], self._target.run)
            return self._results[name]
        with_model = self._target.real_config is not None
        selected = [each for each in check_names(only, with_model=with_model) if each != name]
        selected = selected or check_names(with_model=with_model)[:-1]
        last = own_ops.OwnOpsCheck(self._target, selected, self._results, self.run_check)
        check = Check(name, own_ops.RULE, own_ops.CAUSE, lambda _: last.run())
        # Not through the target, which would credit this check with the calls of those inside it.
        result = self._attempt(check, lambda _: last.run())
        self._ops = last.ops
        return result

    def _attempt(self, check: Check, run: Callable[[Check], str]) -> Result:
        began, failure = perf_counter(), None
        try:
            with without_fallback_warnings():
                status, detail = Status.PASSED, run(check)
        except NotClaimed as reason:
            status, detail = Status.NOT_CLAIMED, str(reason)
        except NotApplicable as reason:
            status, detail = Status.NOT_APPLICABLE, str(reason)
        except NotRun as reason:
            status, detail = Status.NOT_RUN, str(reason)
        except Exception as error:
            failure = _failure(check, error)
            status, detail = Status.FAILED, failure.case
        if failure is not None:
            # Corrupt engine state must not fail the next check. A faulted device may not close.
            with suppress(Exception):
                self._target.stop_engine()
        seconds = round(perf_counter() - began, 3)
        return Result(check.name, check.tier, check.rule, status, detail, seconds, failure)

    def close(self) -> None:
        self._target.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def run_conformance(
    device: str,
    *,
    backend_options: Mapping[str, Any] | None = None,
    attention_backend: str | None = None,
    profile: str = "full",
    only: Patterns = None,
    plugins: Plugins | None = None,
    model: str | None = None,
    dtype: str | None = None,
) -> Report:
    """Runs the suite on a backend. A bad argument or a device that cannot be opened raises."""
    with Suite(
        device,
        backend_options=backend_options,
        attention_backend=attention_backend,
        profile=profile,
        plugins=plugins,
        model=model,
        dtype=dtype,
    ) as suite:
        return suite.run(only)


def _failure(check: Check, error: Exception) -> Failure:
    tried = "; ".join(reversed(getattr(error, "__notes__", [])))
    if isinstance(error, InterfaceError):
        return Failure(tried, "a complete class", str(error), "a method is missing or misspelt")
    if isinstance(error, Mismatch):
        return Failure(
            tried,
            error.expected,
            error.actual,
            error.cause or explain(error, error.suspects or check.likely_cause),
        )
    return Failure(
        tried,
        expected="no exception",
        actual=f"{type(error).__name__}: {error}",
        likely_cause="the code at the end of the traceback does not handle this case",
        traceback="".join(traceback.format_exception(error)),
    )
