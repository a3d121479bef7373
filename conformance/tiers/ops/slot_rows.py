"""Checks the ops that rewrite rows of the sampler's state."""

from typing import Any

import numpy as np

from ferrule.conformance.backend_under_test import BackendUnderTest
from ferrule.conformance.check import Checks, case, require
from ferrule.conformance.compare import require_equal
from ferrule.conformance.harness.ops import OpHarness
from ferrule.conformance.tiers.ops.sizes import Shape
from ferrule.core.contract.device import HostArray
from ferrule.core.contract.sampler import PutRow
from ferrule.core.contract.slot_rows import PutSparseRows, SparseRows
from ferrule.core.tree import leaves

checks = Checks("ops")

_LATE = "`download` returns a view of the array, or puts the copy off until `wait`"
_LARGEST_VOCAB = 2**18 + 1
"""One more than Gemma 3's vocabulary, which is the largest of the supported families."""


@checks.add(
    "put-row",
    rule="PutRow replaces one row of a table and leaves the others",
    cause="the write runs past the row's end, or goes through a narrower type",
)
def put_row(target: BackendUnderTest) -> str:
    def attempt(harness: OpHarness, shape: Shape) -> None:
        op: PutRow[Any] = harness.op(PutRow)
        size = (shape.rows + 1, shape.features)
        for values in (
            harness.rng.integers(2**30, size=size, dtype=np.int32),
            harness.rng.random(size, np.float32),
        ):
            row, expected = values[0], values[1:]
            if row.dtype == np.float32:
                row[0] = -np.inf
            table = harness.put(expected, "float32")
            for index in sorted({0, shape.rows // 2, shape.rows - 1}):
                table = op(table, *harness.device.upload((np.array([index], np.int32), row)))
                expected[index] = row
                require_equal(f"{row.dtype} table", harness.get(table), expected)

    shapes = target.profile.cases([Shape(3, 259), Shape(2, _LARGEST_VOCAB)], [Shape(1025, 33)])
    return target.sweep(PutRow, shapes, attempt)


@checks.add(
    "put-sparse-rows",
    rule="PutSparseRows gives the named rows zeros, -inf where a mask has no bit, and then their "
    "entries, and leaves the other rows",
    cause="bits are read from the wrong end, the sign bit is lost, or old values are left in a row",
)
def put_sparse_rows(target: BackendUnderTest) -> str:
    def attempt(harness: OpHarness, shape: Shape) -> None:
        (count, vocab), rng = (shape.rows, shape.features), harness.rng
        op: PutSparseRows[Any] = harness.op(PutSparseRows, vocab)
        padding_slot = None if target.capabilities.eager_fallback else count + 2
        slots = rng.permutation(count + 2)[:count].astype(np.int32)
        bits = rng.integers(2, size=(count, -(-vocab // 32) * 32), dtype=np.uint8)
        words = np.packbits(bits, axis=1, bitorder="little").view(np.int32)
        many = min(count * vocab // 9, 2**16 + 1)  # as a long prompt's penalty history has
        graph_shapes: dict[object, object] = {}
        for dtype, masks, number in (
            (np.int32, None, many),
            (np.float32, None, 1),
            (np.float32, words, min(many, 2**11 + 1)),
            (np.float32, words, 0),
        ):
            expected: HostArray = rng.integers(1, 2**30, (count + 3, vocab)).astype(dtype)
            table = harness.put(expected, "float32")
            places = rng.choice(count * vocab - 1, number, replace=False)
            places[-1:] = count * vocab - 1  # the last token of the last row
            rows, tokens = np.divmod(places, vocab)
            values = rng.integers(2**30, size=number).astype(dtype)
            if dtype is np.float32:  # a bias may be negative or a ban
                values[1::3], values[2::3] = -values[1::3] / 2**28, -np.inf
            expected[slots] = 0 if masks is None else np.where(bits[:, :vocab], 0, -np.inf)
            expected[slots[rows], tokens] = values
            entries = (slots[rows], tokens.astype(np.int32), values) if number else None
            with case(f"{number} entries, {'without' if masks is None else 'with'} masks"):
                for part in op.prepare(SparseRows(slots, masks, entries), padding_slot):
                    shapes = [(array.shape, array.dtype.name) for array in leaves(part)]
                    first = graph_shapes.setdefault((dtype, masks is None), shapes)
                    cause = "`prepare` does not pad, and one graph must serve each of its parts"
                    require(padding_slot is None or shapes == first, str(first), shapes, cause)
                    table = op(table, harness.device.upload(part))
                actual = harness.get(table)[:padding_slot]
                require_equal(f"{expected.dtype} table", actual, expected[:padding_slot])

    shapes = target.profile.cases(
        [Shape(3, 259), Shape(17, 64)], [Shape(257, 97), Shape(3, _LARGEST_VOCAB)]
    )
    return target.sweep(PutSparseRows, shapes, attempt)


@checks.add(
    "download-order",
    rule="a download holds the values of the moment it was started, whatever is issued later",
    cause=_LATE,
)
def download_order(target: BackendUnderTest) -> str:
    slots, tokens = np.zeros(8, np.int32), np.arange(8, dtype=np.int32)
    padding_slot = None if target.capabilities.eager_fallback else 1
    with target.op_harness(target.config()) as harness:
        # Large copies may take another path, such as a stream of their own.
        for width in target.profile.cases([8, 2**12 + 1], [_LARGEST_VOCAB]):
            op: PutSparseRows[Any] = harness.op(PutSparseRows, width)
            table, downloads = harness.device.zeros((2, width), "int32"), []
            for value in range(3):
                rows = SparseRows(slots[:1], None, (slots, tokens, slots + value))
                for part in op.prepare(rows, padding_slot):
                    table = op(table, harness.device.upload(part))
                downloads.append(harness.device.download(table))
            with case(f"a table of 2 x {width}"):
                for value, download in enumerate(downloads):
                    expected = np.full((1, 8), value)
                    require_equal(f"download {value}", download.wait()[:1, :8], expected, _LATE)
    return "3 downloads under way at once"
