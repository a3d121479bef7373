"""Broken ahead-of-time compilers, and broken ops that rewrite rows of the sampler's state."""

from dataclasses import replace
from itertools import count

import numpy as np
import psutil
import torch

from ferrule.backends import sdk
from ferrule.backends.portable.ops import PortableLinear
from ferrule.backends.portable.slot_rows import PortablePutRow, PortablePutSparseRows
from tests.conformance.faults import SoundBackend, caught_by
from tests.support.strict_backend import StrictBackend, StrictCapturer, StrictDevice


@caught_by("ops.put-row")
class RowIsCutAt16Bits(PortablePutRow):
    def __call__(self, table, index, row):
        table[index, : 2**16] = row[: 2**16]
        return table


@caught_by("ops.put-sparse-rows")
class MasksLoseTheSignBit(PortablePutSparseRows):
    def __call__(self, table, rows):
        masks = None if rows.masks is None else rows.masks & 0x7FFFFFFF
        return super().__call__(table, rows._replace(masks=masks))


@caught_by("ops.put-sparse-rows")
class OnlyOneTileOfRowsIsReplaced(PortablePutSparseRows):
    def __call__(self, table, rows):
        masks = None if rows.masks is None else rows.masks[:16]
        return super().__call__(table, rows._replace(slots=rows.slots[:16], masks=masks))


@caught_by("ops.put-sparse-rows")
class BansAreMadeFinite(PortablePutSparseRows):
    def __call__(self, table, rows):
        entries = rows.entries and (*rows.entries[:2], torch.nan_to_num(rows.entries[2]))
        return super().__call__(table, rows._replace(entries=entries))


@caught_by("ops.put-sparse-rows", profile="full")
class EntryTokensHave18Bits(PortablePutSparseRows):
    def __call__(self, table, rows):
        entries = rows.entries and (rows.entries[0], rows.entries[1] % 2**18, rows.entries[2])
        return super().__call__(table, rows._replace(entries=entries))


class _Unpadded(PortablePutSparseRows):
    def prepare(self, rows, padding_slot):
        return super().prepare(rows, None)


@caught_by("ops.put-sparse-rows")
class SlotRowsAreNotPadded(StrictBackend):
    own_ops = (_Unpadded,)


class _LinearThatCalibrates(PortableLinear):
    def __init__(self, spec, ops):
        super().__init__(spec, ops)
        self.add = ops.get(sdk.Add)

    def pack(self, *arrays):
        sample = self.device.store(np.ones((1, 4), np.float32), self.precision.activations)
        self.add(sample, sample)
        return super().pack(*arrays)


@caught_by("graphs.no-eager-ops")
class PackingCallsAnOp(SoundBackend):
    own_ops = (_LinearThatCalibrates,)
    buckets = StrictBackend.buckets

    def capabilities(self):
        return sdk.Capabilities(eager_fallback=False)


class _EstimatesFromFreeMemory(StrictCapturer):
    def estimate(self, keys, step_bytes):
        return self.device.memory().free // 100


@caught_by("graphs.stable-shapes")
class ReserveFollowsFreeMemory(StrictBackend):
    capturer_class = _EstimatesFromFreeMemory


class _TotalIsWhatIsFree(StrictDevice):
    def memory(self):
        # This process's share, since other tests move the host's free memory both ways.
        used = psutil.Process().memory_info().rss
        return replace(super().memory(), total=self.total + (2**36 - used) // 2**14)


@caught_by("graphs.stable-shapes")
class TotalFollowsTheHost(StrictBackend):
    device_class = _TotalIsWhatIsFree


class _NamesItsSession(StrictDevice):
    sessions = count()

    def fingerprint(self):
        return f"session {next(self.sessions)}"


@caught_by("graphs.fingerprints")
class FingerprintChangesAtEachStart(StrictBackend):
    device_class = _NamesItsSession


class _FoldsWeights(StrictCapturer):
    def capture(self, key, function, params, state, inputs):
        def folded(_, state, inputs):
            return function(params, state, inputs)

        return super().capture(key, folded, params, state, inputs)


@caught_by("graphs.cache")
class WeightsAreCompiledIn(StrictBackend):
    capturer_class = _FoldsWeights


class _CachesByShapes(StrictCapturer):
    """Keeps a cache of its own, as many compilers do."""

    programs = {}  # noqa: RUF012

    def capture(self, key, function, params, state, inputs):
        graph = super().capture(key, function, params, state, inputs)
        if params is None:  # a single op of the suite's
            return graph
        return self.programs.setdefault((key, repr(graph.shapes)), graph)

    def serialize(self, graph):
        return None


@caught_by("graphs.cache")
class CacheIgnoresTheFingerprint(StrictBackend):
    capturer_class = _CachesByShapes


class _CannotLoad(StrictCapturer):
    deserialize = sdk.GraphCapturer.deserialize


@caught_by("graphs.cache")
class StoredGraphsCannotBeLoaded(StrictBackend):
    capturer_class = _CannotLoad
