"""Runs one recurrent op on a pool of its own, and follows each block's state with the reference."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ferrule.conformance.check import case, require
from ferrule.conformance.compare import require_unchanged
from ferrule.conformance.harness.ops import OpHarness
from ferrule.core.contract.device import HostArray
from ferrule.core.contract.graphs import StepShape
from ferrule.core.contract.recurrent import RecurrentOp, StateBatch, StateMeta
from ferrule.core.tree import Tree, map_leaves


@dataclass(frozen=True, slots=True)
class RecurrentLayer:
    """A recurrent op with one layer's params, and what it must compute."""

    op: RecurrentOp[Any, Any]
    run: Callable[..., tuple[Any, Tree]]
    """Called as `run(*inputs, state, meta)`, on the device."""
    definition: Callable[..., tuple[HostArray, HostArray]]
    """Called as `definition(*inputs, state=state)` for one sequence, on the host."""
    draw: Callable[[int], list[HostArray]]
    """Returns random inputs for that many tokens."""
    tolerance: float


@dataclass(frozen=True, slots=True)
class StateRow:
    """One row of a step: its tokens' inputs, and its blocks as `StateMeta` names them."""

    inputs: Sequence[HostArray]
    source: int
    target: int
    snapshot: int = -1
    snapshot_length: int = 0

    def __len__(self) -> int:
        return len(self.inputs[0])

    @property
    def is_decode(self) -> bool:
        return len(self) == 1 and self.source >= 0

    def cut(self, start: int, end: int) -> "StateRow":
        """Returns the chunk of the row that runs those tokens."""
        inputs = [x[start:end] for x in self.inputs]
        chunk = StateRow(inputs, self.target if start else self.source, self.target)
        if start < self.snapshot_length <= end:
            return replace(
                chunk, snapshot=self.snapshot, snapshot_length=self.snapshot_length - start
            )
        return chunk

    def __str__(self) -> str:
        source = "zeros" if self.source < 0 else f"block {self.source}"
        snapshot = f", with {self.snapshot_length} to {self.snapshot}" * (self.snapshot >= 0)
        return f"{len(self)} from {source} to {self.target}{snapshot}"


class StateHarness:
    """Steps one recurrent op by hand, within the backend's step limits and buckets.

    The layout is opaque, so a state is tested by going on from it. A step is padded to
    `least`, its fewest sequences and, if it has a prompt, tokens.
    """

    def __init__(
        self,
        ops: OpHarness,
        layer: RecurrentLayer,
        num_blocks: int,
        least: tuple[int, int] = (1, 1),
    ) -> None:
        self.ops, self.layer, self._least, backend = ops, layer, least, ops.backend
        self._limits, self._buckets = backend.settings.limits, []
        if not backend.capabilities().eager_fallback:
            self._buckets = sorted(backend.buckets(backend.settings))
        self._pool = layer.op.allocate(num_blocks)
        self._expected: dict[int, HostArray] = {}
        self._meta_sizes: dict[StepShape, Tree] = {}

    def row(self, tokens: int, source: int, target: int, *snapshot: int) -> StateRow:
        return StateRow(self.layer.draw(tokens), source, target, *snapshot)

    def run(self, *rows: StateRow, sliced: bool = False) -> HostArray:
        """Runs and checks the rows in as few steps as fit, and returns their outputs.

        Pass prefills before decodes. A row whose inputs hold NaN is not judged.
        """
        outputs = []
        for step in self._steps(rows):
            decode_only = all(row.is_decode for row in step)
            sequences = max(len(step), min(self._least[0], self._limits.capacity))
            fewest = sequences if decode_only else min(self._least[1], self._limits.max_tokens)
            tokens = max(sum(map(len, step)), fewest)
            outputs.append(self.step(step, StepShape(tokens, sequences, 1, decode_only), sliced))
        return np.vstack(outputs)

    def go_on(self, *blocks: int) -> None:
        """Checks the state in each block, by running a further token on it."""
        self.run(*(self.row(1, block, block) for block in blocks))

    def step(self, rows: Sequence[StateRow], shape: StepShape, sliced: bool = False) -> HostArray:
        shape, live = self.ops.backend.select(self._buckets, shape) or shape, sum(map(len, rows))
        listed = "; ".join(map(str, rows[:4])) + f"; {len(rows) - 4} more" * (len(rows) > 4)
        with case(f"rows [{listed}] in a step of {shape.tokens} tokens"):
            parts = [*(row.inputs for row in rows), self.layer.draw(shape.tokens - live)]
            inputs = [np.vstack(column) for column in zip(*parts, strict=True)]
            out = self._launch(inputs, self._meta(rows, shape), sliced)
            require(len(out) == shape.tokens, f"an output of {shape.tokens} rows", out.shape)
            is_finite: Any = np.isfinite(out.astype(np.float32)).all(1)
            if rows:
                with np.errstate(invalid="ignore"):
                    expected = np.vstack(list(map(self._follow, rows)))
                if (judged := np.isfinite(expected).all(1)).any():
                    self.ops.require_activations(
                        "output", out[:live][judged], expected[judged], None, self.layer.tolerance
                    )
                cause = "a clamp or a maximum drops NaN, so a request that must fail goes on"
                require(not is_finite[:live][~judged].any(), "NaN for NaN", "finite rows", cause)
            if np.isfinite(inputs[0]).all():
                cause = "a padding row reads a block, or its output is never written"
                require(is_finite[live:].all(), "finite outputs for padding", "NaN", cause)
        return out[:live]

    def _follow(self, row: StateRow) -> HostArray:
        """Returns the row's expected output, and notes the states that it leaves."""
        before = None if row.source < 0 else self._expected[row.source]
        if row.snapshot >= 0:
            first = (x[: row.snapshot_length] for x in row.inputs)
            _, self._expected[row.snapshot] = self.layer.definition(*first, state=before)
        out, self._expected[row.target] = self.layer.definition(*row.inputs, state=before)
        return out

    def _steps(self, rows: Sequence[StateRow]) -> Iterator[list[StateRow]]:
        limits = self._limits
        step: list[StateRow] = []
        for row in rows:
            for start in range(0, len(row), limits.max_tokens):
                chunk = row.cut(start, start + limits.max_tokens)
                prompts = sum(not each.is_decode for each in (*step, chunk))
                fits = (
                    len(step) < limits.capacity
                    and prompts <= limits.max_prefills
                    and sum(map(len, step)) + len(chunk) <= limits.max_tokens
                    and (limits.mixed_phases or prompts in (0, len(step) + 1))
                )
                if step and (start or not fits):
                    yield step
                    step = []
                step.append(chunk)
        yield step

    def _meta(self, rows: Sequence[StateRow], shape: StepShape) -> Tree:
        def prepare(rows: Sequence[StateRow]) -> Tree:
            starts = np.cumsum([0, *map(len, rows)], dtype=np.int32)
            blocks = [(row.source, row.target, row.snapshot, row.snapshot_length) for row in rows]
            columns = np.array(blocks, np.int32).reshape(-1, 4).T.copy()
            return self.layer.op.prepare(StateBatch(shape, StateMeta(starts, *columns)))

        if shape not in self._meta_sizes:
            self._meta_sizes[shape] = map_leaves(np.shape, prepare([]))
        meta, empty_sizes = prepare(rows), self._meta_sizes[shape]
        sizes = map_leaves(np.shape, meta)
        cause = "`prepare` sizes an array by the batch's contents, which no graph can replay"
        require(sizes == empty_sizes, f"meta of shapes {empty_sizes}", sizes, cause)
        return meta

    def _launch(self, inputs: Sequence[HostArray], meta: Tree, sliced: bool) -> HostArray:
        ops = self.ops
        placed = tuple(ops.put_between_guards(x) if sliced else (ops.put(x), None) for x in inputs)
        meta = ops.device.upload(meta)
        before = ops.get((placed, meta))
        with ops.device.poisoning():
            out, self._pool = self.layer.run(*(array for array, _ in placed), self._pool, meta)
        cause = "the op works in place; only `state` may be changed"
        require_unchanged("argument array", ops.get((placed, meta)), before, cause)
        result: HostArray = ops.get(out)
        return result
