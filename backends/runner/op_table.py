"""Chooses one implementation for each op that a model asks for."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from typing import Any, cast

from ferrule.core.block_sizes import describe_block_sizes
from ferrule.core.contract.attention import Attention, AttentionSpec
from ferrule.core.contract.block import DecoderBlock, DecoderBlockSpec
from ferrule.core.contract.collective_ops import AllGather, AllReduce
from ferrule.core.contract.collectives import Collectives
from ferrule.core.contract.device import A, Device, Precision
from ferrule.core.contract.experts import ComposedExperts
from ferrule.core.contract.fused import (
    PORTABLE_PRIORITY,
    ComposedAddLayerNorm,
    ComposedAddRMSNorm,
    ComposedGatedMLP,
    ComposedLinear,
    ComposedMLP,
    GatedMLPSpec,
)
from ferrule.core.contract.graphs import GraphCapturer
from ferrule.core.contract.ops import LinearSpec, Op, Ops, OpT
from ferrule.core.contract.optional import PackedAttention, PackedAttentionSpec
from ferrule.core.contract.slot_rows import ComposedPutSparseRows
from ferrule.core.errors import BackendError, ConfigError
from ferrule.core.weight_format import Formats, fusable_runs

OpClass = type[Op[Any, Any]]
OpCheck = Callable[[OpClass, Hashable, Ops[Any]], str | None]
"""A function that returns a reason to skip an op that claims to support a spec, or None."""

COMPOSED_OPS: list[OpClass] = [
    ComposedAddRMSNorm,
    ComposedAddLayerNorm,
    ComposedLinear,
    ComposedGatedMLP,
    ComposedMLP,
    ComposedExperts,
]
"""The default layers that are made of other ops."""
_DEFAULT_OPS: list[OpClass] = [*COMPOSED_OPS, ComposedPutSparseRows, AllReduce, AllGather]


class OpTable(Ops[A]):
    """Picks and caches, for each op kind and spec, the supported op of the highest priority.

    Among equal priorities, the implementation that was registered first wins.
    """

    def __init__(
        self,
        device: Device[A],
        precision: Precision,
        offered: Iterable[OpClass],
        *,
        attention_name: str | None = None,
        capturer: GraphCapturer | None = None,
        collectives: Collectives[A] | None = None,
        check_op: OpCheck | None = None,
    ) -> None:
        self.collectives = collectives
        self.device = device
        self.precision = precision
        self._offered: list[OpClass] = [*offered, *_DEFAULT_OPS]
        self._offered.sort(key=lambda op: -op.priority)
        self._attention_name = attention_name
        self._capturer = capturer
        self._check_op = check_op
        self._built: dict[tuple[str, Hashable], Op[Any, A]] = {}
        self.chosen: list[OpClass] = []
        self.unadapted: list[Op[Any, A]] = []
        """The ops that were built, without the capturer's wrappers."""
        self.fallbacks: list[str] = []
        """A message for each op whose preferred implementation was skipped, with the reason."""

    def get(self, kind: type[OpT], spec: Hashable = None) -> OpT:
        op, refusals = self._lookup(kind, spec)
        if op is None:
            reasons = refusals or "none is registered"
            raise BackendError(f"this device has no {kind.kind} op that fits the model ({reasons})")
        return op

    def find(self, kind: type[OpT], spec: Hashable = None) -> OpT | None:
        op, refusals = self._lookup(kind, spec)
        if op is None and refusals:
            instead = "dequantised weights" if formats_of(spec) else "separate ops"
            self._note_fallback(f"{kind.kind} falls back to {instead} ({refusals})")
        return op

    @property
    def built(self) -> list[Op[Any, A]]:
        return list(self._built.values())

    def describe(self) -> str:
        kinds_by_name: dict[str, list[str]] = {}
        for op in self.chosen:
            kinds_by_name.setdefault(op.name, []).append(op.kind)
        return "; ".join(f"{name} ({', '.join(kinds)})" for name, kinds in kinds_by_name.items())

    def _lookup(self, kind: type[OpT], spec: Hashable) -> tuple[OpT | None, str]:
        """Returns the op for a spec, built on first use; or None, and why each op refuses it."""
        if (kind.kind, spec) not in self._built:
            implementation, refusals = self._choose(kind.kind, spec)
            if implementation is None:
                return None, refusals
            self._build(implementation, spec)
        return cast(OpT, self._built[kind.kind, spec]), ""

    def _build(self, implementation: OpClass, spec: Hashable) -> None:
        op = implementation(spec, self)
        self.unadapted.append(op)
        self._built[op.kind, spec] = self._capturer.adapt(op) if self._capturer else op
        if implementation not in self.chosen:
            self.chosen.append(implementation)

    def _note_fallback(self, note: str) -> None:
        if note not in self.fallbacks:
            self.fallbacks.append(note)

    def _choose(self, kind: str, spec: Hashable) -> tuple[OpClass | None, str]:
        """Returns the best op that supports the spec, if any, and why those before it do not."""
        refusals: list[str] = []
        is_fallback = False
        for op in self._candidates(kind):
            if not takes_formats(op, spec):
                continue
            reason = why_undeclared(op, spec) or op.why_unsupported(spec, self)
            if reason is None and self._check_op:
                reason = self._check_op(op, spec, self)
            if reason is None:
                if is_fallback:
                    self._note_fallback(f"{kind} falls back to {op.name} ({'; '.join(refusals)})")
                return op, "; ".join(refusals)
            if op in COMPOSED_OPS and formats_of(spec) and not refusals:
                continue  # its parts have given their own reasons
            refusals.append(f"{op.name}: {reason}")
            is_fallback |= op.priority > PORTABLE_PRIORITY  # a portable op may step aside
        return None, "; ".join(refusals)

    def _candidates(self, kind: str) -> list[OpClass]:
        candidates = [op for op in self._offered if op.kind == kind]
        if kind not in (Attention.kind, DecoderBlock.kind) or self._attention_name is None:
            return candidates
        named = [op for op in candidates if op.name == self._attention_name]
        # A fused block has its own way to attend, so one of another name would ignore the flag.
        if not named and kind == Attention.kind:
            known = ", ".join(dict.fromkeys(op.name for op in candidates))
            raise ConfigError(
                f"--attention-backend {self._attention_name!r} is unknown; this device has {known}"
            )
        return named


def formats_of(spec: Hashable) -> Formats:
    """Returns the formats of the matrices of any op's spec. Most kinds have none."""
    return getattr(spec, "formats", ())


def without_formats(spec: Any) -> Any:
    """Returns the spec of the same op on matrices of floats."""
    return replace(spec, formats=()) if formats_of(spec) else spec


def takes_formats(op: OpClass, spec: Hashable) -> bool:
    """Whether an op is meant for the spec's matrices: floats, or quantised in those formats."""
    formats = formats_of(spec)
    sharing_an_input = (
        formats if isinstance(spec, LinearSpec) else formats[:2] * isinstance(spec, GatedMLPSpec)
    )
    needs_several_matmuls = len(fusable_runs(sharing_an_input)) > 1
    if op in COMPOSED_OPS:  # they pass the formats on
        return needs_several_matmuls or op is not ComposedLinear
    if not formats:
        return not op.format_features
    is_declared = all(each and each.features <= op.format_features for each in formats)
    return is_declared and not needs_several_matmuls


def why_undeclared(op: OpClass, spec: Hashable) -> str | None:
    """Returns what the spec needs that the op's class attributes do not declare, or None."""
    if issubclass(op, Attention) and isinstance(spec, AttentionSpec):
        if spec.block_size not in op.block_sizes:
            legal = describe_block_sizes(op.block_sizes)
            return f"--block-size {spec.block_size} is not supported, only {legal}"
        missing = spec.extras - op.extras
    elif issubclass(op, DecoderBlock | PackedAttention) and isinstance(
        spec, DecoderBlockSpec | PackedAttentionSpec
    ):
        missing = spec.extras - op.extras
    else:
        return None
    return f"it has no {', '.join(sorted(missing))}" if missing else None
