"""Broken executors and graphs, whose mistake shows only once the cache has several groups."""

from dataclasses import replace

from ferrule.backends.portable.recurrent import ScanMeta
from tests.conformance.faults import StaticGraph, WholeExecutor, caught_by


@caught_by("engine.qwen3.cache-groups")
class AdmissionsTableStartsAtZero(WholeExecutor):
    def submit(self, plan):
        new = {admission.slot for admission in plan.admitted}
        writes = (x._replace(start=0) if x.slot in new else x for x in plan.table_writes)
        return super().submit(replace(plan, table_writes=tuple(writes)))


@caught_by("engine.qwen3_5-moe.cache-groups")
class DecodesTakeNoSnapshots(WholeExecutor):
    def submit(self, plan):
        decoding = {row.slot for row in plan.generation}
        moves = (move for move in plan.state_moves if move.slot not in decoding)
        return super().submit(replace(plan, state_moves=tuple(moves)))


@caught_by("engine.qwen3_5-moe.cache-groups")
class AdmissionClearsTheState(WholeExecutor):
    def submit(self, plan):
        new = {admission.slot for admission in plan.admitted}
        moves = (x._replace(source=-1) if x.slot in new else x for x in plan.state_moves)
        return super().submit(replace(plan, state_moves=tuple(moves)))


@caught_by("engine.granite-hybrid.cache-groups", "full")
class SnapshotsAreCapturedByValue(StaticGraph):
    def refresh(self, inputs, live_rows):
        super().refresh(inputs, live_rows)
        for meta in self.inputs.model.metas if hasattr(self.inputs, "model") else ():
            if isinstance(meta, ScanMeta):
                meta.decodes.snapshots.fill_(-1)
