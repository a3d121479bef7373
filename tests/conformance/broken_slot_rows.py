"""Broken ops that rewrite rows of the slot_rows's state."""

from ferrule.backends.portable import slot_rows
from tests.conformance.faults import caught_by


@caught_by("ops.put-sparse-rows")
class MasksLoseTheSignBit(slot_rows.PortablePutSparseRows):
    def __call__(self, table, rows):
        masks = None if rows.masks is None else rows.masks & 0x7FFFFFFF
        return super().__call__(table, rows._replace(masks=masks))
