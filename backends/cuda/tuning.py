"""`ferrule tune`: checks and times each kernel's candidate tiles, and stores the fastest."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ferrule.backends.cuda.op import TritonOp
from ferrule.backends.cuda.tiles import Tiles, write_table
from ferrule.backends.cuda.timing import seconds_on_device
from ferrule.backends.cuda.workloads import typical_call
from ferrule.backends.sdk import Settings, TuningContext

_WORTH_CHANGING = 0.98
"""A candidate must take at most this share of the default's time. Less is noise."""


def tune(context: TuningContext, settings: Settings, path: Path, repeats: int) -> Iterator[str]:
    """The table keeps what it holds for other models, and is written after each kernel."""
    ops = [op for op in context.chosen if isinstance(op, TritonOp)]
    owners = {key: op for op in ops for key in op.candidates}
    for key, op in owners.items():
        device, seconds = op.device, {}
        write_table(path, device.describe(), device.tiles)  # a bad path should cost no work
        yield key
        for tiles in op.candidates[key]:
            device.tiles[key] = tiles
            candidate = type(op)(op.spec, context.ops)
            if failure := context.check(candidate):
                yield f"  {tiles}: refused, {failure}"
                continue
            seconds[tiles] = _time(candidate, key, settings, repeats)
            yield f"  {tiles}: {seconds[tiles] * 1e6:,.1f} µs"
        del device.tiles[key]
        if seconds:
            device.tiles[key] = _best(seconds, default=op.candidates[key][0])
        write_table(path, device.describe(), device.tiles)
        yield f"  chosen: {device.tiles.get(key, 'none')}"
    yield f"the table is in {path}"


def _time(op: TritonOp[Any], key: str, settings: Settings, repeats: int) -> float:
    return seconds_on_device(op.device, typical_call(op, key.partition(":")[0], settings), repeats)


def _best(seconds: dict[Tiles, float], default: Tiles) -> Tiles:
    return min(seconds, key=lambda tiles: seconds[tiles] * _WORTH_CHANGING ** (tiles == default))
