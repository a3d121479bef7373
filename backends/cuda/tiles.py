"""Kernel tile sizes, and the JSON table in which `ferrule tune` stores the best for a chip."""

import json
import re
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, Field, ValidationError
from pydantic.dataclasses import dataclass

from ferrule.backends.sdk import ConfigError, cache_folder, write_atomically


def _require_power_of_two(size: int) -> int:
    if size & (size - 1):
        raise ValueError("must be a power of two")
    return size


_Size = Annotated[int, Field(ge=1, le=2**14), AfterValidator(_require_power_of_two)]


@dataclass(frozen=True, config={"extra": "forbid"})
class Tiles:
    """A kernel's launch configuration: its tile's M, N and K sizes, warps and pipeline stages.

    A kernel uses only some of the sizes.
    """

    rows: _Size = 1
    columns: _Size = 1
    depth: _Size = 1
    warps: Literal[1, 2, 4, 8, 16, 32] = 4
    stages: Annotated[int, Field(ge=1, le=8)] = 1
    """Triton's `num_stages`: how many iterations of the loop have loads in flight at once."""
    library: bool = False
    """Whether cuBLAS runs in place of the kernel."""

    def __str__(self) -> str:
        sizes = [f"{name}={size}" for name, size in asdict(self).items() if size > 1]
        return "cuBLAS" if self.library else " ".join(sizes)


class _TableFile(BaseModel):
    """The stored format of a tile table."""

    version: Literal[1]
    chip: str
    tiles: dict[str, Tiles]


def default_table_path(chip: str) -> Path:
    return cache_folder() / "tiles" / f"{re.sub('[^a-z0-9]+', '-', chip.lower())}.json"


def read_table(path: Path, chip: str) -> dict[str, Tiles]:
    """Reads a chip's tuned tiles, keyed by kernel and shape. Raises `ConfigError` if it is bad."""
    name, advice = f"the tile table {path}", "delete it, and run `ferrule tune` again"
    try:
        table = _TableFile.model_validate(json.loads(path.read_bytes()))
    except OSError as error:
        raise ConfigError(f"{name} cannot be read: {error.strerror}") from None
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, problem["loc"])) or "the top level"
        raise ConfigError(f"{name}, at {where}: {problem['msg']}; {advice}") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{name} is not JSON ({error}); {advice}") from None
    if table.chip != chip:
        raise ConfigError(f"{name} is for {table.chip!r}, and this is {chip!r}")
    return table.tiles


def write_table(path: Path, chip: str, tiles: dict[str, Tiles]) -> None:
    text = _TableFile(version=1, chip=chip, tiles=tiles).model_dump_json(indent=1)
    try:
        write_atomically(path, text)
    except OSError as error:
        raise ConfigError(f"the tile table {path} cannot be written: {error.strerror}") from None
