"""The op that rewrites rows of `SlotState` from a sparse description, to keep uploads small."""

from abc import abstractmethod
from typing import NamedTuple

import numpy as np

from ferrule.core.contract.device import A, HostArray
from ferrule.core.contract.fused import COMPOSED_PRIORITY
from ferrule.core.contract.ops import Op, Ops
from ferrule.core.contract.sampler import PutRow


class SparseRows(NamedTuple):
    """New rows for some slots, on the host. A row is zeros, except for its mask and its entries."""

    slots: HostArray
    """The slots whose rows are replaced, int32 `[rows]`, all different."""
    masks: HostArray | None
    """A bitmask of the allowed tokens of each row, int32 `[rows, ceil(vocab / 32)]`, or None.

    Token `t` gets -inf unless bit `t % 32` of word `t // 32` is set. Only the bias has masks.
    """
    entry_slots: HostArray
    """The slot of each entry, int32 `[entries]`. Each is among `slots`."""
    entry_tokens: HostArray
    """The token of each entry, int32 `[entries]`. No pair of slot and token is listed twice."""
    entry_values: HostArray
    """The value of each entry, `[entries]` of the table's type. An entry overrides the mask."""


class PutSparseRows(Op[int, A]):
    """Replaces rows of a table of `SlotState`, and returns it. The spec is the vocabulary size.

    It runs outside graphs and makes its own uploads, which should be no larger than `rows`.
    """

    kind = "put_sparse_rows"

    @abstractmethod
    def __call__(self, table: A, rows: SparseRows) -> A: ...


class ComposedPutSparseRows(PutSparseRows[A]):
    """The default `PutSparseRows`: builds each dense row on the host and uploads it to `PutRow`."""

    name = "composed"
    priority = COMPOSED_PRIORITY - 100  # below the portable op, which uploads 32 times less
    composite = True

    def __init__(self, spec: int, ops: Ops[A]) -> None:
        super().__init__(spec, ops)
        self._put_row: PutRow[A] = ops.get(PutRow)

    def __call__(self, table: A, rows: SparseRows) -> A:
        for index, slot in enumerate(rows.slots):
            row = np.zeros(self.spec, rows.entry_values.dtype)
            if rows.masks is not None:
                bits = rows.masks[index].view(np.uint8)
                row[np.unpackbits(bits, count=self.spec, bitorder="little") == 0] = -np.inf
            own = rows.entry_slots == slot
            row[rows.entry_tokens[own]] = rows.entry_values[own]
            table = self._put_row(table, *self.device.upload((rows.slots[index : index + 1], row)))
        return table
