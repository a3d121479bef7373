"""The op that rewrites rows of `SlotState` from a sparse description, to keep uploads small."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Generic, NamedTuple

import numpy as np

from ferrule.core.contract.attention import pad
from ferrule.core.contract.device import A, HostArray
from ferrule.core.contract.fused import COMPOSED_PRIORITY
from ferrule.core.contract.ops import Op, Ops
from ferrule.core.contract.sampler import PutRow
from ferrule.core.tree import Tree

PADDED_ROWS = 8
"""The most rows in one call that goes through a graph."""
_PADDED_ENTRIES = 2048


class SparseRows(NamedTuple, Generic[A]):
    """New rows for some slots. A row is zeros, except for its mask and its entries.

    Padding names the table's last row any number of times, with full masks and entries of 0.
    """

    slots: A
    """The slots whose rows are replaced, int32 `[rows]`. All are different, but for padding."""
    masks: A | None
    """A bitmask of the allowed tokens of each row, int32 `[rows, ceil(vocab / 32)]`, or None.

    Token `t` gets -inf unless bit `t % 32` of word `t // 32` is set. Only the bias has masks.
    """
    entries: tuple[A, A, A] | None
    """The int32 slots, the int32 tokens and the values, of the table's type, to write afterwards.

    Each is `[entries]`, and no pair of slot and token comes twice, but for padding. A slot may be
    one whose row an earlier call replaced. None if there are none, which happens only to the bias.
    """


class PutSparseRows(Op[int, A]):
    """Replaces rows of a table of `SlotState`, and returns it. The spec is the vocabulary size."""

    kind = "put_sparse_rows"

    def prepare(self, rows: SparseRows[HostArray], padding_slot: int | None) -> Iterator[Tree]:
        """Cuts `rows` into the host arguments of one or more calls. It runs outside graphs.

        With a `padding_slot` the calls go through a graph, so their shapes may depend only on the
        values' type and on whether there are masks. The default yields `SparseRows`.
        """
        if padding_slot is None:
            yield rows
            return
        none = np.zeros(0, np.int32)
        entries = rows.entries or (none, none, none.astype(np.float32))
        # Entries start in the last call that has rows, so that no later call wipes them.
        row_starts = range(0, len(rows.slots), PADDED_ROWS)
        entry_starts = range(0, len(entries[0]) or 1, _PADDED_ENTRIES)
        starts = [(start, len(entries[0])) for start in row_starts[:-1]]
        starts += [(row_starts[-1] + i * PADDED_ROWS, at) for i, at in enumerate(entry_starts)]
        for first_row, first_entry in starts:
            some, masks = slice(first_row, first_row + PADDED_ROWS), rows.masks
            slots, tokens, values = (each[first_entry:][:_PADDED_ENTRIES] for each in entries)
            yield SparseRows(
                pad(rows.slots[some], PADDED_ROWS, fill=padding_slot),
                None if masks is None else pad(masks[some], PADDED_ROWS, masks.shape[1], fill=-1),
                (
                    pad(slots, _PADDED_ENTRIES, fill=padding_slot),
                    pad(tokens, _PADDED_ENTRIES),
                    pad(values, _PADDED_ENTRIES),
                ),
            )

    @abstractmethod
    def __call__(self, table: A, rows: Tree) -> A:
        """Writes one of the parts that `prepare` yielded, which is now on the device."""


class ComposedPutSparseRows(PutSparseRows[A]):
    """The default `PutSparseRows`: builds each dense row on the host, and hands it to `PutRow`."""

    name = "composed"
    priority = COMPOSED_PRIORITY - 100  # below the portable op, which uploads 32 times less
    composite = True

    def __init__(self, spec: int, ops: Ops[A]) -> None:
        super().__init__(spec, ops)
        self._put_row: PutRow[A] = ops.get(PutRow)

    def prepare(self, rows: SparseRows[HostArray], padding_slot: int | None) -> Iterator[Tree]:
        for index, slot in enumerate(rows.slots):
            row = np.zeros(self.spec, rows.entries[2].dtype if rows.entries else np.float32)
            if rows.masks is not None:
                bits = rows.masks[index].view(np.uint8)
                row[np.unpackbits(bits, count=self.spec, bitorder="little") == 0] = -np.inf
            if rows.entries:
                slots, tokens, values = rows.entries
                row[tokens[slots == slot]] = values[slots == slot]
            yield rows.slots[index : index + 1], row

    def __call__(self, table: A, rows: tuple[A, A]) -> A:
        return self._put_row(table, *rows)
