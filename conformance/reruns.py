"""Runs checks again for an own op that they did not reach, with that op ahead of all others."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import product
from typing import Any, NoReturn

from ferrule.conformance.backend_under_test import BackendUnderTest, Case, DTypeFlag
from ferrule.conformance.check import (
    WITHOUT_VERDICT,
    Mismatch,
    NotRun,
    Refused,
    case,
)
from ferrule.conformance.families import FAMILIES
from ferrule.conformance.harness.ops import OpHarness
from ferrule.conformance.op_usage import OwnOp
from ferrule.conformance.profile import PROFILES, Profile
from ferrule.conformance.tiers import CHECKS
from ferrule.core.contract.attention import Attention
from ferrule.core.contract.ops import Op

OP_TIERS = "ops", "attention"
FUSED_BLOCKS = "models.fused-blocks"
SPLIT_MODEL = "collectives.split-model"

_SMALL_RERUN_CASES = 3
_PUT_FIRST = "only when put ahead of another op"
_Options = dict[str, Any]


def precisions(target: BackendUnderTest) -> Iterator[_Options]:
    """Yields the options of each precision that the backend claims."""
    yield from ({"dtype": dtype} for dtype in dict.fromkeys([*target.dtypes, target.default_dtype]))
    for quantization in target.capabilities.quantizations:
        for dtype in target.dtypes:
            yield {"dtype": dtype, "quantization": quantization}


def as_flags(options: _Options) -> str:
    return " ".join(f"--{key.replace('_', '-')} {value}" for key, value in options.items())


def rerun_sweeps(
    target: BackendUnderTest, op: OwnOp, chosen: Sequence[str], its_checks: Sequence[str]
) -> None:
    """Puts the op first in the chosen checks, then tries its checks with other flags and sizes."""
    profile = target.profile
    usual = target.swept_options() if profile.is_full else [{"dtype": target.main_dtype}]
    limit = profile.pick(_SMALL_RERUN_CASES, None)
    for name in chosen:
        if profile.is_full or not op.cases:
            _force(op, name, _Variant(target, profile, usual, limit=limit), _PUT_FIRST)
    profiles, blocks = dict.fromkeys([profile, PROFILES["full"]]), _block_size_for(target, op)
    for sizes, options, name in product(profiles, precisions(target), its_checks):
        if not op.cases:
            variant = _Variant(
                target, sizes, [options | blocks], limit=limit if sizes is profile else 1
            )
            source = name if sizes is profile else f"a case of the full profile's {name}"
            _force(op, name, variant, f"only in {source} with {as_flags(options | blocks)}")


def _block_size_for(target: BackendUnderTest, op: OwnOp) -> _Options:
    """Returns a block size for an attention that leaves the default one to another own op."""
    if not issubclass(op.source, Attention) or target.block_size in op.source.block_sizes:
        return {}
    has_sibling = any(each.kind == op.kind and each.cases for each in target.usage.ops.values())
    legal = (size for size in op.source.block_sizes if size in target.capabilities.block_sizes)
    size = next(legal, None)
    return {"block_size": size} if size and has_sibling else {}


def rerun_siblings(target: BackendUnderTest, op: OwnOp) -> None:
    """Puts the op first in a model that another op of its kind has served."""
    for sibling in list(target.usage.ops.values()):
        names = [name for name in sibling.used_by if name != SPLIT_MODEL]
        if sibling.kind == op.kind and names and not op.used_by:
            _force(op, names[0], target, _PUT_FIRST)


def rerun_full_models(target: BackendUnderTest, op: OwnOp) -> None:
    """Puts the op first in each dtype and family that the small profile leaves out."""
    own = target.plugins.architectures(op.plugin, target.backend)
    names = [f"engine.{dtype}" for dtype in target.dtypes if op.refusals]
    for name, family in FAMILIES.items():
        if not family.in_small_profile and (op.refusals or family.architecture in own):
            names.append(f"pooling.{name}.rows" if family.pooling else f"engine.{name}.chunking")
    for name in names:
        if name in CHECKS and not op.used_by:
            full = _Variant(target, PROFILES["full"], [])
            _force(op, name, full, f"only in the full profile's {name}")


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


def swept_kinds(target: BackendUnderTest) -> dict[str, str]:
    """Returns the kind of op that each check sweeps, by the check's name."""
    kinds = {}
    for name, check in CHECKS.items():
        if check.tier in OP_TIERS:
            dry = _DryRun(target, PROFILES["full"], [])
            with suppress(Mismatch, *WITHOUT_VERDICT):
                check.run(dry)
            if dry.kind is not None:
                kinds[name] = dry.kind
    return kinds
