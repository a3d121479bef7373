"""The ops that rewrite rows of the sampler's state, over the array API."""

from math import inf

from ferrule.backends.portable.base import Portable, compiled, find_runtime
from ferrule.backends.sdk import Array, Ops, PutRow, PutSparseRows, SparseRows

_MASK_CHUNK_ROWS = 16
"""The masks unpacked at a time. Each bit takes a few bytes, which no memory plan reserves."""


class PortablePutRow(Portable, PutRow[Array]):
    """The portable `PutRow`."""

    @compiled(state=0)
    def __call__(self, table: Array, index: Array, row: Array) -> Array:
        return self.runtime.scatter(table, (index,), row[None, :])


class PortablePutSparseRows(Portable, PutSparseRows[Array]):
    """Uploads token masks as bits, and unpacks them on the device."""

    @classmethod
    def why_unsupported(cls, spec: int, ops: Ops[Array]) -> str | None:
        if ops.get(PutRow).name not in (cls.name, Portable.name):
            return "the device brings its own put_row"
        if (runtime := find_runtime(ops.device)) and runtime.is_traced:
            return "its shapes vary"
        return super().why_unsupported(spec, ops)

    def __call__(self, table: Array, rows: SparseRows) -> Array:
        entries = (rows.entry_slots, rows.entry_tokens), rows.entry_values
        slots, masks, uploaded = self.device.upload(  # not every device takes empty arrays
            (rows.slots, rows.masks, entries if len(rows.entry_slots) else None)
        )
        for start in range(0, len(rows.slots), _MASK_CHUNK_ROWS):
            chunk = slice(start, min(start + _MASK_CHUNK_ROWS, len(rows.slots)))
            table = self._reset(table, slots[chunk], None if masks is None else masks[chunk, :])
        return table if uploaded is None else self._put_entries(table, *uploaded)

    @compiled(state=0)
    def _reset(self, table: Array, slots: Array, masks: Array | None) -> Array:
        xp = self.xp
        rows = xp.zeros_like(table[:1, :])
        if masks is not None:
            bits = (masks[:, :, None] >> self.runtime.arange(32)) & 1
            rows = xp.where(xp.reshape(bits, (slots.shape[0], -1))[:, : self.spec] == 0, -inf, rows)
        return self.runtime.scatter(table, (slots,), rows)

    @compiled(state=0)
    def _put_entries(self, table: Array, indices: tuple[Array, Array], values: Array) -> Array:
        return self.runtime.scatter(table, indices, values)


OPS: list[type[Portable]] = [PortablePutRow, PortablePutSparseRows]
