"""Checks that each value of an engine flag gives right results, or is refused.

Starting an engine may take a long compilation, so values are tried together, and one at a time only
to find which of them was refused or is at fault.
"""

from collections.abc import Iterator
from contextlib import suppress
from enum import Enum
from itertools import pairwise
from typing import Any, Literal, get_args, get_origin

import numpy as np

from ferrule.backends.runner.backend import RunnerBackend
from ferrule.conformance.backend_under_test import BackendUnderTest, DTypeFlag
from ferrule.conformance.check import (
    WITHOUT_VERDICT,
    Checks,
    Mismatch,
    NotApplicable,
    NotClaimed,
    case,
    pluralize,
    require,
)
from ferrule.conformance.compare import MAX_FP8_KV_SHARE
from ferrule.conformance.families import FLAGS_MODEL
from ferrule.conformance.harness.attention import AttentionHarness, Span, decode_span
from ferrule.conformance.harness.ops import OpHarness
from ferrule.conformance.harness.traffic import TrafficGenerator, greedy
from ferrule.conformance.harness.workloads import (
    fill_a_step,
    fill_every_slot,
    fill_the_context,
    roomy_pool,
)
from ferrule.conformance.memory_budget import require_within_budget
from ferrule.conformance.tiers.attention_cases import (
    Heads,
    costly_dtypes,
    priority_for,
    step_sizes,
    sweep_heads,
)
from ferrule.conformance.tiers.attention_storage import require_block_bytes
from ferrule.core.contract.attention import AttentionSpec
from ferrule.core.errors import ConfigError
from ferrule.core.limits import UNLIMITED

checks = Checks("flags")

Flags = dict[str, Any]

_BLOCK_SIZES = 1, 2, 4, 7, 8, 16, 24, 32, 48, 64, 128, 256, 512
_SHORT_CONTEXT = 37


def _describe(flags: Flags) -> str:
    def spelt(name: str, value: Any) -> str:
        name = name.replace("_", "-")
        if isinstance(value, dict):
            return " ".join(f"--backend-option {key}={each}" for key, each in value.items())
        return f"--{'no-' * (not value)}{name}" if isinstance(value, bool) else f"--{name} {value}"

    return " ".join(spelt(name, value) for name, value in flags.items() if value is not None)


def _accepts(target: BackendUnderTest, **flags: Any) -> bool:
    try:
        return target.backend_class(target.config(**flags)).settings is not None
    except ConfigError:
        return False


def _unclaimed(target: BackendUnderTest) -> Iterator[Flags]:
    claims, limits = target.capabilities, target.backend.step_limits()
    for quantization in {"int8", "int16"} - set(claims.quantizations):
        yield {"quantization": quantization}
    yield from ({"block_size": size} for size in _BLOCK_SIZES if size not in claims.block_sizes)
    if limits.max_sequences < min(UNLIMITED, 2**16):
        yield {"max_num_seqs": limits.max_sequences + 1}
    if limits.max_tokens < min(UNLIMITED, 2**20):
        yield {"max_num_batched_tokens": limits.max_tokens + 1}
    if limits.chunk_alignment > 1:
        yield {"max_num_batched_tokens": limits.chunk_alignment - 1}
    if not claims.collectives:
        yield {"tensor_parallel_size": 2}
    yield {"max_model_len": target.config().spec.max_length + 1}


@checks.add(
    "refusals",
    rule="a value beyond the capabilities or the step limits is refused, and never ignored",
    cause="`settings` or `config` is overridden, and no longer holds flags to the capabilities",
)
def refusals(target: BackendUnderTest) -> str:
    values = list(_unclaimed(target))
    for flags in values:
        if _accepts(target, **flags):
            with case(_describe(flags)):
                raise Mismatch("a `ConfigError` that names the flag", "it was accepted")
    return pluralize(len(values), "value")


def _block_sizes(target: BackendUnderTest) -> list[int]:
    """Returns the legal block sizes to try: all of a short list, or else a spread of them."""
    sizes, lists = set(_BLOCK_SIZES), [target.capabilities.block_sizes]
    lists += [getattr(op.source, "block_sizes", ()) for op in target.usage.ops.values()]
    for legal in lists:
        sizes |= set(legal if len(legal) <= 16 else legal[: 2 if legal[0] == 1 else 3])
    return [size for size in sorted(sizes) if size <= 2**12 and _accepts(target, block_size=size)]


def _own_block_sizes(target: BackendUnderTest) -> tuple[DTypeFlag, list[int]]:
    """Returns a dtype and the block sizes with which the attention does not fall back."""
    sizes = _block_sizes(target)
    if not isinstance(target.backend, RunnerBackend):
        return target.main_dtype, sizes
    priorities: dict[DTypeFlag, list[float]] = {}
    for dtype in costly_dtypes(target):
        with target.op_harness(target.config(dtype=dtype)) as ops:
            specs = (Heads(4, 1, 128).spec(size) for size in sizes)
            priorities[dtype] = [priority_for(target, ops, spec) for spec in specs]
    dtype = max(priorities, key=lambda each: max(priorities[each]))
    best = max(priorities[dtype])
    return dtype, [s for s, each in zip(sizes, priorities[dtype], strict=True) if each == best]


def _odd_block_size(target: BackendUnderTest) -> int:
    """Returns a block size that is no power of two, or failing that any but the default."""
    sizes = target.cached(_own_block_sizes)[1]
    return max(sizes, key=lambda n: (n.bit_count() > 1, n != target.block_size, -abs(n - 8)))


@checks.add(
    "block-size",
    rule="attention is right at each block size that the backend and the op accept",
    cause="the block size is taken for the default, a power of two, or at most a tile",
)
def block_size(target: BackendUnderTest) -> str:
    is_full = target.profile.is_full

    def attempt(ops: OpHarness, spec: AttentionSpec) -> None:
        harness = AttentionHarness(ops, spec, target.profile.pick(2, 7 + 256 // spec.block_size))
        page, pages = harness.page_size, ops.rng.permutation(harness.num_pages).tolist()
        alignment = harness.limits.chunk_alignment
        if is_full:
            harness.poison()
        owned = np.split(pages, [2, 4]) if is_full else [np.array(pages)]
        seqs = [harness.seq(own.tolist()) for own in owned]
        ends = [page - 1, page, len(seqs[-1].k) - page + 2][-len(seqs) :]
        spans = [Span(seq, 0, end) for seq, end in zip(seqs, ends, strict=True)]
        cuts = {0, ends[-1], *([page + 3 - (page + 3) % alignment] * is_full)}
        for start, end in pairwise(sorted(cuts)):
            harness.run(*(spans[:-1] if start == 0 else []), Span(seqs[-1], start, end))
        for step in range(target.profile.pick(1, 2)):
            harness.run(*(decode_span(each.seq, each.end + step) for each in spans), padded=is_full)
        if is_full and spec.window is None:
            require_block_bytes(ops, harness.op)

    target.runner_backend(target.config())
    own, odd = target.cached(_own_block_sizes)[1], _odd_block_size(target)
    sizes, windowed = _block_sizes(target), {own[0], odd, own[-1]}
    if not target.capabilities.eager_fallback and len(own) > 6:  # each size compiles many shapes
        sizes, windowed = sorted(windowed), {odd}
    passed = []
    for size in (n for n in target.profile.pick([odd], sizes) if n != target.block_size):
        cases = [Heads(), *[Heads(window=size + 3)] * (is_full and size in windowed)]
        options: Flags = {"block_size": size, "max_model_len": 5 * size + 320}
        options |= step_sizes(target, 4, 256) if is_full else {}
        dtypes = costly_dtypes(target) if size in own else [target.main_dtype]
        with case(f"--block-size {size}"), suppress(NotClaimed):
            sweep_heads(target, cases, attempt, dtypes=dtypes, **options)
            passed.append(f"{size}{' (on a fallback)' * (size not in own)}")
    if not passed:
        raise NotClaimed(f"the only block size is {target.block_size}")
    return ", ".join(passed)


def _start(target: BackendUnderTest, flags: Flags, tight_pool: bool) -> TrafficGenerator:
    options: Flags = {"dtype": target.cached(_own_block_sizes)[0], "max_model_len": 64, **flags}
    own_options = target.backend_options | options.pop("backend_options", {})
    config = target.config(FLAGS_MODEL, **options)
    config = config.model_copy(update={"backend_options": own_options})
    settings = target.backend_class(config).settings
    size = settings.block_size
    blocks = -(-_SHORT_CONTEXT // size) if tight_pool else roomy_pool(settings)
    if tight_pool:  # with no --max-model-len, the pool lowers the context after the weights load
        config = config.model_copy(update={"max_model_len": None})
    config = config.model_copy(update={"num_kv_blocks": blocks})
    return target.traffic(config, blocks * size, overlap=settings.overlap)


def _serve(target: BackendUnderTest, flags: Flags, tight_pool: bool = False) -> str | None:
    """Takes an engine with `flags` to each of its limits, or returns why start-up refuses them."""
    with case(_describe(flags) + ", and a pool that lowers the context" * tight_pool):
        try:
            traffic = _start(target, flags, tight_pool)
        except (ConfigError, NotClaimed) as refusal:
            return str(refusal)
        is_eager = traffic.harness.config.enforce_eager
        fill_the_context(traffic)
        if not is_eager or target.capabilities.eager_fallback:  # or each shape would compile
            fill_every_slot(traffic)
            fill_a_step(traffic, traffic.harness.settings.limits.max_tokens + 1)
        if not is_eager:
            traffic.harness.require_no_compilation()
    return None


def _try(target: BackendUnderTest, flags: Flags, *, tight_pool: bool = False) -> str:
    """Serves with all the flags that the backend takes, and names the one at fault on a failure."""
    target.profile.require_full()
    taken = {name: value for name, value in flags.items() if _accepts(target, **{name: value})}
    try:
        refusal = _serve(target, taken, tight_pool)
    except WITHOUT_VERDICT:
        raise
    except Exception:
        for name in taken if len(taken) > 1 else ():
            with suppress(Exception):  # a faulted device may not close
                target.stop_engine()
            with suppress(*WITHOUT_VERDICT):
                _serve(target, {name: taken[name]})
        raise
    if refusal is not None:
        taken = {name: value for name, value in taken.items() if not _serve(target, {name: value})}
    if not taken:
        raise NotClaimed(refusal or f"{_describe(flags)} is refused")
    refused = {name: value for name, value in flags.items() if name not in taken}
    return _describe(taken) + f"; refused: {_describe(refused)}" * bool(refused)


@checks.add(
    "smallest",
    rule="the smallest value of each flag is right, in a pool so small that it lowers the context",
    cause="a size of 1 is special, or `allocate`'s `max_model_len` is ignored",
)
def smallest(target: BackendUnderTest) -> str:
    target.profile.require_full()
    flags = step_sizes(target, 1, 1) | {
        "block_size": target.cached(_own_block_sizes)[1][0],
        "max_logprobs": 1,
        "enable_prefix_caching": False,
        "async_scheduling": False,
    }
    return _try(target, flags, tight_pool=True)


@checks.add(
    "odd",
    rule="sizes that are no powers of two, and no multiples of one another, are right",
    cause="a size is rounded down, or a buffer is sized for the default",
)
def odd(target: BackendUnderTest) -> str:
    target.profile.require_full()
    size = _odd_block_size(target)
    flags = step_sizes(target, 11, 53) | {
        "block_size": size,
        "max_model_len": size * (64 // size + 1) + size // 2 + 1,
        "max_logprobs": 1000,  # more than the vocabulary
    }
    return _try(target, flags)


@checks.add(
    "largest",
    rule="steps of over 256 sequences and over 4,096 tokens, in large blocks, are right",
    cause="a buffer, a grid or an index is sized for the defaults",
)
def largest(target: BackendUnderTest) -> str:
    target.profile.require_full()
    limits, sizes = target.backend.settings.limits, target.cached(_own_block_sizes)[1]
    flags = step_sizes(
        target,
        min(max(256, limits.capacity), 1024) + 9,
        min(max(4096, limits.max_tokens), 2**14) + 9,
    )
    size = max((size for size in sizes if size <= 256), default=sizes[0])
    context = max(512, flags["max_num_batched_tokens"] // 16) + 3
    return _try(target, flags | {"block_size": size, "max_model_len": context, "max_logprobs": 65})


@checks.add(
    "enforce-eager",
    rule="with no graphs, full steps and the whole context are right",
    cause="an op relies on a buffer or a padding that only capture sets up",
)
def enforce_eager(target: BackendUnderTest) -> str:
    sizes = step_sizes(target, 17, 130) if target.capabilities.eager_fallback else {}
    if not _accepts(target, enforce_eager=True):
        raise NotClaimed("--enforce-eager is refused")
    return _try(target, {"enforce_eager": True, **sizes})


@checks.add(
    "quantization",
    rule="each claimed quantization is right through the engine, in small and large steps",
    cause="the kernels for few and for many rows disagree on a layout, or one is not captured",
)
def quantization(target: BackendUnderTest) -> str:
    if not target.capabilities.quantizations:
        raise NotClaimed("no quantization is claimed")
    for scheme in target.capabilities.quantizations:
        target.profile.require_full()
        flags = {"quantization": scheme, "dtype": "auto", **step_sizes(target, 33, 257)}
        if refusal := _serve(target, flags):
            raise Mismatch(f"--quantization {scheme}, which is claimed, to be served", refusal)
    return ", ".join(target.capabilities.quantizations)


@checks.add(
    "kv-cache-dtype",
    rule="`--kv-cache-dtype fp8` about halves the KV cache and is right, or is refused",
    cause="the executor or a fused block ignores the flag, or a graph does not update the scales",
)
def kv_cache_dtype(target: BackendUnderTest) -> str:
    flags: Flags = {"kv_cache_dtype": "fp8"}
    if not _accepts(target, **flags):
        raise NotClaimed("--kv-cache-dtype fp8 is refused")
    if not target.capabilities.eager_fallback:  # each start compiles for long
        target.profile.require_full()
    flags |= target.profile.pick({"enforce_eager": True}, step_sizes(target, 9, 65))
    with case(_describe(flags)):
        try:
            traffic = _start(target, flags, tight_pool=False)
        except ConfigError as refusal:
            raise NotClaimed(str(refusal)) from None
        harness, model = traffic.harness, traffic.harness.config.spec.config
        values = 2 * model["num_hidden_layers"] * model["num_key_value_heads"] * model["head_dim"]
        most = MAX_FP8_KV_SHARE * 2 * values * harness.settings.block_size
        actual = harness.plan.bytes_per_block
        require(actual <= most, f"at most {most:.0f} bytes a block", actual)
        traffic.run([5], greedy(2))
        if target.profile.is_full:
            fill_the_context(traffic)
            fill_every_slot(traffic)
            harness.require_no_compilation()
    return traffic.summary()


def _values(annotation: Any) -> list[Any]:
    """Returns all the values of a type that has only a few."""
    if annotation is bool:
        return [False, True]
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    if isinstance(annotation, type):
        return [member.value for member in annotation] if issubclass(annotation, Enum) else []
    return [value for part in get_args(annotation) for value in _values(part)]


@checks.add(
    "backend-options",
    rule="each value of an option that is a switch or a choice is right",
    cause="a path that is off by default has a fault",
)
def backend_options(target: BackendUnderTest) -> str:
    current = target.backend.options.model_dump(mode="json")
    # A number or a text may name another device or an address, so only the user can vary it.
    choices = [
        {"backend_options": {name: value}}
        for name, field in target.backend_class.Options.model_fields.items()
        for value in _values(field.annotation)
        if name not in target.backend_options and value != current[name]
    ]
    if not choices:
        raise NotApplicable("no option that is left unset is a switch or a choice")
    target.profile.require_full()
    sizes = step_sizes(target, 9, 65)
    refused = [flags for flags in choices if _serve(target, flags | sizes)]
    return ", ".join(_describe(flags) + " (refused)" * (flags in refused) for flags in choices)


@checks.add(
    "gpu-memory-utilization",
    rule="a lower `--gpu-memory-utilization` is kept to",
    cause="the backend changes the config, or a cache grows into the memory that is left",
)
def gpu_memory_utilization(target: BackendUnderTest) -> str:
    if not target.has_own_memory:
        raise NotApplicable("the pool is not sized by measuring the device")
    target.profile.require_full()
    config = target.config(num_kv_blocks=None, gpu_memory_utilization=0.5)
    return require_within_budget(target.traffic(config))
