"""The last check: each op of the plugins under test must have run in a check that passed.

An op that the checks did not reach is tried again ahead of the others, then in other precisions,
then at the full profile's sizes. Only one that is still out of reach fails.
"""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import product
from typing import Any, NoReturn

from ferrule.backends.runner.backend import RunnerBackend
from ferrule.conformance.backend_under_test import BackendUnderTest, Case, DTypeFlag
from ferrule.conformance.check import (
    WITHOUT_VERDICT,
    Mismatch,
    NotApplicable,
    NotRun,
    Refused,
    case,
    pluralize,
)
from ferrule.conformance.families import FAMILIES
from ferrule.conformance.harness.ops import OpHarness
from ferrule.conformance.op_usage import RANK_CALLS_FILE, OwnOp
from ferrule.conformance.profile import PROFILES, Profile
from ferrule.conformance.report import OpResult, OpStatus, Refusal, Result, Status
from ferrule.conformance.tiers import CHECKPOINT_TIER, CHECKS
from ferrule.core.contract.attention import Attention
from ferrule.core.contract.block import DecoderBlock
from ferrule.core.contract.ops import Op
from ferrule.core.errors import InterfaceError

NAME = "coverage.own-ops"
RULE = "each op that the plugin offers is called in a check that judges its results"
CAUSE = (
    "`why_unsupported` refuses too much, so its checks passed on another op; or no model uses it"
)

_OP_TIERS = "ops", "attention"
_MODEL_TIERS = "engine", "models"
_SMALL_RERUN_CASES = 3
_FUSED_BLOCKS = "models.fused-blocks"
_SPLIT_MODEL = "collectives.split-model"
_PUT_FIRST = "only when put ahead of another op"
_Options = dict[str, Any]


@dataclass(slots=True)
class OwnOpsCheck:
    """Judges the own ops whose checks are among `selected`, and runs any that it still needs."""

    target: BackendUnderTest
    selected: Sequence[str]
    results: Mapping[str, Result]
    """The checks that have run. `run_check` adds to it."""
    run_check: Callable[[str], object]
    ops: tuple[OpResult, ...] = ()
    _caught_up: list[str] = field(default_factory=list)

    def run(self, target: BackendUnderTest) -> str:
        if not isinstance(target.backend, RunnerBackend):
            raise NotApplicable("the backend brings its own executor")
        self._find_all()
        # Such a plugin is disabled, so its checks have passed on other ops.
        faults = [f"plugin {name}: {why}" for name, why in target.plugins.interface_errors.items()]
        if faults and not self._first_failure(self.selected):
            raise InterfaceError("; ".join(faults))
        errors: list[Exception] = []
        verdicts = {}
        for op in list(target.usage.ops.values()):
            try:
                verdicts[op] = self._judge(op)
            except Exception as error:
                verdicts[op] = OpStatus.FAILED, "it failed when it was put ahead of the others"
                errors.append(error)
        self.ops = tuple(_result(op, *verdict) for op, verdict in verdicts.items())
        if errors:
            raise errors[0]
        return self._conclude()

    def _conclude(self) -> str:
        for name in self._caught_up:  # this run reports them nowhere else
            if failure := self.results[name].failure:
                with case(name), case(failure.case):
                    raise Mismatch(failure.expected, failure.actual, failure.likely_cause)
        if not self.ops:
            raise NotApplicable("the backend has no ops of its own")
        if idle := [op for op in self.ops if op.status is OpStatus.NEVER_RAN]:
            with case(", ".join(f"{op.name} {op.kind}" for op in idle)):
                actual = "; ".join(f"{op.implementation} never ran: {op.detail}" for op in idle)
                raise Mismatch("at least one call of each", actual)
        counts = Counter(op.status for op in self.ops)
        detail = ", ".join(f"{counts[status]} {status}" for status in OpStatus if counts[status])
        if counts[OpStatus.FAILED] or not counts[OpStatus.PROVED]:
            raise NotRun(detail)
        return detail

    def _find_all(self) -> None:
        """Lists the ops that a hook offers only under some flags."""
        target = self.target
        ranks = [{"tensor_parallel_size": 2}] * target.capabilities.collectives
        for options in [*_precisions(target), *ranks]:
            known = set(target.usage.ops)
            target.plugins.find_own(target.backend_class(target.config(**options)), _flags(options))
            for key in target.usage.ops.keys() - known:
                target.usage.ops[key].needs_ranks = options in ranks

    def _judge(self, op: OwnOp) -> tuple[OpStatus, str]:
        if verdict := _settled(op):
            return verdict
        kinds = self.target.cached(_swept_kinds)
        its_checks = [name for name, kind in kinds.items() if kind == op.kind]
        if its_checks:
            chosen = [name for name in its_checks if name in self.selected]
            if not chosen:
                return OpStatus.NOT_SELECTED, "its checks were not selected"
            mixed = [n for n in self.selected if CHECKS[n].tier in _OP_TIERS and n not in kinds]
            self._catch_up(op, [*chosen, *mixed])
            if verdict := _settled(op):
                return verdict
            if failed := self._first_failure(chosen):
                return OpStatus.UNPROVED, f"{failed} failed on another op"
            if op.offered_with and not self._is_whole:
                return OpStatus.NOT_SELECTED, f"it is offered only with {op.offered_with}"
            self._force_sweeps(op, chosen, its_checks)
        if not op.cases:
            self._catch_up(op, self.selected)
            if not its_checks and not self._is_used(op):
                self._force_models(op)
        if op.cases or self._is_used(op):
            return OpStatus.PROVED, op.extra_run
        return self._excuse(op, is_swept=bool(its_checks))

    def _excuse(self, op: OwnOp, *, is_swept: bool) -> tuple[OpStatus, str]:
        """Says why nothing called the op: a limit of this run, or else a fault of the plugin."""
        if op.needs_ranks and self.target.capabilities.collectives:
            outcome = self.results.get(_SPLIT_MODEL)
            why = f"was {outcome.status}: {outcome.detail}" if outcome else "was not selected"
            if outcome and outcome.status in (Status.PASSED, Status.FAILED):
                why = "did not prove it"
            return OpStatus.UNPROVED, f"it needs tensor parallelism, and {_SPLIT_MODEL} {why}"
        if not is_swept:
            if failed := self._first_failure([n for n in self.selected if "packaging" not in n]):
                return OpStatus.UNPROVED, f"only a model calls it, and {failed} failed"
            if not self._has_models(op):
                return OpStatus.NOT_SELECTED, "no selected check ran a model that calls it"
            if not op.refusals and (others := ", ".join(self._models_left_out(op))):
                return OpStatus.UNPROVED, f"no model asked for it; give --model with a {others}"
        if not op.refusals:
            return OpStatus.NEVER_RAN, "no check and no model called it"
        reasons = ", ".join(f'"{each.reason}"' for each in _refusals(op)[:3])
        return OpStatus.NEVER_RAN, f"it refused {pluralize(len(op.refusals), 'spec')}: {reasons}"

    @property
    def _is_whole(self) -> bool:
        return all(n in self.selected or each.tier == CHECKPOINT_TIER for n, each in CHECKS.items())

    def _has_models(self, op: OwnOp) -> bool:
        """Whether the checks of an op that only models call were selected."""
        if op.kind == DecoderBlock.kind and _FUSED_BLOCKS in self.selected:
            return True
        tiers = ([n for n in CHECKS if CHECKS[n].tier == tier] for tier in _MODEL_TIERS)
        return any(names and set(names) <= set(self.selected) for names in tiers)

    def _first_failure(self, names: Sequence[str]) -> str | None:
        return next((n for n in names if n in self.results and self.results[n].failure), None)

    def _models_left_out(self, op: OwnOp) -> list[str]:
        """Returns the architectures of the op's plugin for which the run has no checkpoint."""
        target, real = self.target, self.target.real_config
        known = {family.architecture for family in FAMILIES.values()}
        known |= {real.spec.architecture} if real else set()
        return [
            a for a in target.plugins.architectures(op.plugin, target.backend) if a not in known
        ]

    def _is_used(self, op: OwnOp) -> bool:
        """Whether a judged model called the op, in this process or in a tensor-parallel rank."""
        outcome, path = self.results.get(_SPLIT_MODEL), self.target.folder / RANK_CALLS_FILE
        has_passed = outcome is not None and outcome.status is Status.PASSED and path.exists()
        if has_passed and not op.used_by and op.key in json.loads(path.read_text()):
            op.used_by.append(_SPLIT_MODEL)
        return bool(op.used_by)

    def _catch_up(self, op: OwnOp, names: Sequence[str]) -> None:
        """Runs checks until one settles the op. Under pytest, they may have run elsewhere."""
        for name in names:
            is_engine = CHECKS[name].tier not in _OP_TIERS
            if _settled(op) or (is_engine and self._is_used(op)):
                return
            if name not in self.results:
                self.run_check(name)
                self._caught_up.append(name)

    def _force_sweeps(self, op: OwnOp, chosen: Sequence[str], its_checks: Sequence[str]) -> None:
        target, profile = self.target, self.target.profile
        usual = target.swept_options() if profile.is_full else [{"dtype": target.main_dtype}]
        limit = profile.pick(_SMALL_RERUN_CASES, None)
        for name in chosen:
            if profile.is_full or not op.cases:
                _force(op, name, _Variant(target, profile, usual, limit=limit), _PUT_FIRST)
        profiles, blocks = dict.fromkeys([profile, PROFILES["full"]]), self._block_size_for(op)
        for sizes, options, name in product(profiles, _precisions(target), its_checks):
            if not op.cases:
                variant = _Variant(
                    target, sizes, [options | blocks], limit=limit if sizes is profile else 1
                )
                source = name if sizes is profile else f"a case of the full profile's {name}"
                _force(op, name, variant, f"only in {source} with {_flags(options | blocks)}")

    def _block_size_for(self, op: OwnOp) -> _Options:
        """Returns a block size for an attention that leaves the default one to another own op."""
        target = self.target
        if not issubclass(op.source, Attention) or target.block_size in op.source.block_sizes:
            return {}
        has_sibling = any(each.kind == op.kind and each.cases for each in target.usage.ops.values())
        legal = (size for size in op.source.block_sizes if size in target.capabilities.block_sizes)
        size = next(legal, None)
        return {"block_size": size} if size and has_sibling else {}

    def _force_models(self, op: OwnOp) -> None:
        """Puts the op first where a sibling served, then in each other dtype and family."""
        target = self.target
        for sibling in list(target.usage.ops.values()):
            names = [name for name in sibling.used_by if name != _SPLIT_MODEL]
            if sibling.kind == op.kind and names and not op.used_by:
                _force(op, names[0], target, _PUT_FIRST)
        if target.profile.is_full or not self._has_models(op) or self._first_failure(self.selected):
            return
        own = target.plugins.architectures(op.plugin, target.backend)
        names = [f"engine.{dtype}" for dtype in target.dtypes if op.refusals]
        for name, family in FAMILIES.items():
            if not family.in_small_profile and (op.refusals or family.architecture in own):
                names.append(
                    f"pooling.{name}.rows" if family.pooling else f"engine.{name}.chunking"
                )
        for name in names:
            if name in CHECKS and not op.used_by:
                full = _Variant(target, PROFILES["full"], [])
                _force(op, name, full, f"only in the full profile's {name}")


def _settled(op: OwnOp) -> tuple[OpStatus, str] | None:
    if op.failed:
        return OpStatus.FAILED, f"it failed {op.failed[0]}"
    if op.doubted:
        return OpStatus.UNPROVED, f"{op.doubted[0]}, which calls it, failed"
    return (OpStatus.PROVED, op.extra_run) if op.cases else None


def _precisions(target: BackendUnderTest) -> Iterator[_Options]:
    yield from ({"dtype": dtype} for dtype in dict.fromkeys([*target.dtypes, target.default_dtype]))
    for quantization in target.capabilities.quantizations:
        for dtype in target.dtypes:
            yield {"dtype": dtype, "quantization": quantization}


def _flags(options: _Options) -> str:
    return " ".join(f"--{key.replace('_', '-')} {value}" for key, value in options.items())


def _force(op: OwnOp, name: str, target: BackendUnderTest, how: str) -> None:
    """Runs a check with `op` ahead of all others. A case that it refuses is skipped."""
    check, before = CHECKS[name], [*op.used_by]
    target.stop_engine()
    target.usage.forced = op
    try:
        with case(f"{name}, with {op} put first"), suppress(*WITHOUT_VERDICT):
            target.run(check)
    except Mismatch as mismatch:
        mismatch.suspects = check.likely_cause
        raise
    finally:
        target.usage.forced = None
        with suppress(Exception):  # a faulted device may not close
            target.stop_engine()
    op.extra_run = how if op.cases or op.used_by != before else ""


class _Variant(BackendUnderTest):
    """The same target with other sizes and precisions. A sweep ends after `limit` cases."""

    def __init__(
        self,
        target: BackendUnderTest,
        profile: Profile,
        options: list[_Options],
        *,
        limit: int | None = None,
    ) -> None:
        target.stop_engine()
        vars(self).update(vars(target))
        self.profile, self._swept, self._limit = profile, options, limit
        if options and (size := options[0].get("block_size")):
            self.use_block_size(size)

    def swept_options(self, dtypes: Sequence[DTypeFlag] | None = None) -> list[_Options]:
        return self._swept[: len(dtypes) if dtypes else None]

    def sweep(
        self,
        kind: type[Op[Any, Any]],
        cases: Sequence[Case] | Callable[[OpHarness], Sequence[Case]],
        attempt: Callable[[OpHarness, Case], None],
        dtypes: Sequence[DTypeFlag] | None = None,
        **options: Any,
    ) -> str:
        done: list[Case] = []

        def limited(harness: OpHarness, each: Case) -> None:
            if len(done) == self._limit:
                raise Refused("the small profile has had enough cases")
            attempt(harness, each)
            done.append(each)

        return super().sweep(kind, cases, limited, dtypes, **options)


class _DryRun(_Variant):
    """A target that ends each check before it opens the device, and notes what it sweeps."""

    kind: str | None = None

    def sweep(self, kind: type[Op[Any, Any]], *_: Any, **__: Any) -> NoReturn:
        self.kind = kind.kind
        raise NotRun

    def runner_backend(self, *_: Any, **__: Any) -> NoReturn:
        raise NotRun

    engine = runner_backend


def _swept_kinds(target: BackendUnderTest) -> dict[str, str]:
    """Returns the kind of op that each check sweeps, by the check's name."""
    kinds = {}
    for name, check in CHECKS.items():
        if check.tier in _OP_TIERS:
            dry = _DryRun(target, PROFILES["full"], [])
            with suppress(Mismatch, *WITHOUT_VERDICT):
                check.run(dry)
            if dry.kind is not None:
                kinds[name] = dry.kind
    return kinds


def _refusals(op: OwnOp) -> tuple[Refusal, ...]:
    reasons = Counter(reason for _, reason in op.refusals)
    return tuple(Refusal(*each) for each in reasons.most_common())


def _result(op: OwnOp, status: OpStatus, detail: str) -> OpResult:
    return OpResult(
        kind=op.kind,
        name=op.source.name,
        implementation=op.source.__name__,
        plugin=op.plugin,
        status=status,
        detail=detail,
        cases=op.cases.total(),
        checks=tuple(op.cases or dict.fromkeys(op.used_by if status is OpStatus.PROVED else ())),
        refusals=_refusals(op),
    )
