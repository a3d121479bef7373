"""The ops that rewrite rows of the sampler's state, over the array API."""

from math import inf

from ferrule.backends.portable.base import Portable, compiled
from ferrule.backends.sdk import Array, Ops, PutRow, PutSparseRows, SparseRows

_MASK_CHUNK_ROWS = 16
"""The masks unpacked at a time. Each bit takes a few bytes, which no memory plan reserves."""


class PortablePutRow(Portable, PutRow[Array]):
    """The portable `PutRow`."""

    @compiled(state=0)
    def __call__(self, table: Array, index: Array, row: Array) -> Array:
        return self.runtime.scatter(table, (index,), row[None, :])


class PortablePutSparseRows(Portable, PutSparseRows[Array]):
    """The portable `PutSparseRows`, which unpacks token masks on the device."""

    @classmethod
    def why_unsupported(cls, spec: int, ops: Ops[Array]) -> str | None:
        if ops.get(PutRow).name not in (cls.name, Portable.name):
            return "the device brings its own put_row"
        return super().why_unsupported(spec, ops)

    @compiled(state=0)
    def __call__(self, table: Array, rows: SparseRows[Array]) -> Array:
        xp, scatter, count = self.xp, self.runtime.scatter, rows.slots.shape[0]
        zeros = xp.zeros_like(table[:1, :])
        if rows.masks is None:
            table = scatter(table, (rows.slots,), zeros)
        else:
            shifts = self.runtime.arange(32)
            bits = xp.ones_like(shifts) << shifts
            for start in range(0, count, _MASK_CHUNK_ROWS):
                chunk = slice(start, min(start + _MASK_CHUNK_ROWS, count))
                is_banned = (rows.masks[chunk, :, None] & bits) == 0
                is_banned = xp.reshape(is_banned, (is_banned.shape[0], -1))[:, : self.spec]
                table = scatter(table, (rows.slots[chunk],), xp.where(is_banned, -inf, zeros))
        return scatter(table, rows.entries[:2], rows.entries[2]) if rows.entries else table


OPS: list[type[Portable]] = [PortablePutRow, PortablePutSparseRows]
