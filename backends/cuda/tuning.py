"""Implements `ferrule tune`: checks and times candidate tiles, and stores the fastest."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from ferrule.backends.cuda.tiles import Tiles, write_table
from ferrule.backends.cuda.timing import seconds_on_device
from ferrule.backends.cuda.triton_op import TritonOp
from ferrule.backends.cuda.workloads import typical_call
from ferrule.backends.sdk import BackendError, Settings, TuningContext

_MAX_TIME_RATIO = 0.98
"""The fraction of the default's time that a candidate must beat. A smaller gain is noise."""


def tune(context: TuningContext, settings: Settings, path: Path, repeats: int) -> Iterator[str]:
    """Tunes each kernel that the table at `path` lacks, and yields lines of progress.

    The table is written after each kernel, so an interrupted run can be resumed.
    """
    ops = [op for op in context.chosen if isinstance(op, TritonOp)]
    owners = {key: op for op in ops for key in op.candidates}
    device = ops[0].device
    write_table(path, device.describe(), device.tiles)  # a bad path should cost no work
    if known := owners.keys() & device.tiles.keys():
        yield f"{len(known)} kernels are in the table already; delete it to tune them again"
    # Twice, since an op with two kernels fails each check until the broken one has other tiles.
    for key, op in [*owners.items()] * 2:
        if key not in device.tiles:
            yield key
            yield from _tune_kernel(
                context, op, key, partial(_time, settings=settings, repeats=repeats)
            )
            write_table(path, device.describe(), device.tiles)
            if fault := device.fault():
                raise BackendError(f"the GPU has faulted ({fault}); run this again to go on")
    yield f"the table is in {path}"


def _tune_kernel(
    context: TuningContext, op: TritonOp[Any], key: str, time: Callable[..., float]
) -> Iterator[str]:
    """Tries each candidate for the table's `key`, and sets it to the fastest that is correct."""
    table, seconds, untried = op.device.tiles, {}, list(op.candidates[key])
    while untried and not op.device.fault():
        table[key] = tiles = untried.pop(0)
        candidate = type(op)(op.spec, context.ops)
        if failure := context.check(candidate):
            yield f"  {tiles}: refused, {failure}"
        else:
            seconds[tiles] = time(candidate, key)
            yield f"  {tiles}: {seconds[tiles] * 1e6:,.1f} µs"
    del table[key]
    if seconds:
        table[key] = _best(seconds, default=op.candidates[key][0])
    elif untried:  # after a fault; the self-check will try it
        table[key] = untried[0]
    yield f"  chosen: {table.get(key, 'none')}"


def _time(op: TritonOp[Any], key: str, settings: Settings, repeats: int) -> float:
    return seconds_on_device(op.device, typical_call(op, key.partition(":")[0], settings), repeats)


def _best(seconds: dict[Tiles, float], default: Tiles) -> Tiles:
    return min(seconds, key=lambda tiles: seconds[tiles] * _MAX_TIME_RATIO ** (tiles == default))
