"""Keeps compiled graphs on disk between starts, in a file for each fingerprint.

A file is one line, with the format's version and a checksum, and then the capturer's own bytes.
"""

import logging
import os
import stat
from collections.abc import Callable
from dataclasses import replace
from hashlib import sha256
from pathlib import Path
from time import perf_counter
from uuid import uuid4

from ferrule.backends.runner.fingerprint import graph_fingerprint, with_params
from ferrule.core.contract.graphs import Graph, GraphCapturer, GraphKey, StepFunction
from ferrule.core.disk_cache import cache_folder, write_bytes_atomically
from ferrule.core.tree import Tree

logger = logging.getLogger(__name__)

CACHE_TOPIC, FAILURE_TOPIC = "graph cache", "graphs not cached"
"""The topics of the start-up log, which `ferrule compile` reads too."""

_VERSION = 1


def graph_folder() -> Path:
    return cache_folder() / "graphs"


class GraphCache:
    """Gives each graph its fingerprint, and loads it from disk in place of capturing it if it can.

    Without `uses_disk` it only adds the fingerprints. No fault of the cache stops a start.
    `any_rank` tells whether a flag is true on any tensor-parallel rank.
    """

    def __init__(
        self,
        capturer: GraphCapturer,
        engine_fingerprint: str,
        uses_disk: bool,
        any_rank: Callable[[bool], bool],
    ) -> None:
        self._capturer, self._engine = capturer, engine_fingerprint
        self._uses_disk, self._any_rank = uses_disk, any_rank
        self._with_params = ""  # the params are the same for every graph
        self._folder = graph_folder() if uses_disk else None
        self._loaded = self._compiled = self._stored = 0
        self._seconds = 0.0
        self._failure: str | None = None
        self._warned: set[str] = set()

    def bypass(self, reason: str) -> None:
        """Keeps the graphs off the disk, and gives them fingerprints that no other start has."""
        self._folder, self._engine = None, uuid4().hex
        self._failure = f"graphs cannot be kept: {reason}"
        self._warn(self._failure)

    def capture(
        self, key: GraphKey, function: StepFunction, params: Tree, state: Tree, inputs: Tree
    ) -> Graph:
        began = perf_counter()
        self._with_params = self._with_params or with_params(self._engine, params)
        key = replace(key, fingerprint=graph_fingerprint(self._with_params, key, state, inputs))
        path = self._folder and self._folder / f"{key.fingerprint}.graph"
        graph = self._load(path, params, state, inputs) if path else None
        # A capture may run the function, with its collectives, so every rank captures or none does.
        is_missing = self._uses_disk and self._any_rank(graph is None)
        if graph is None or is_missing:
            graph = self._capturer.capture(key, function, params, state, inputs)
            self._compiled += 1
            if path:
                self._store(path, graph)
        else:
            self._loaded += 1
        self._seconds += perf_counter() - began
        return graph

    def finish(self) -> None:
        """Learns whether another rank could not keep its graphs, since only one rank reports."""
        if self._uses_disk and self._any_rank(self._failure is not None):
            self._failure = self._failure or "another rank cannot keep its graphs; its log says why"

    def describe(self) -> dict[str, str]:
        """Returns the lines for the start-up log."""
        if not self._uses_disk:
            return {}
        line = f"{self._compiled} compiled and {self._loaded} loaded in {self._seconds:.1f} s"
        if self._loaded or self._stored:  # or else the backend keeps them in a place of its own
            line += f", in {self._folder}"
        return {CACHE_TOPIC: line, **({FAILURE_TOPIC: self._failure} if self._failure else {})}

    def _load(self, path: Path, params: Tree, state: Tree, inputs: Tree) -> Graph | None:
        try:
            return self._capturer.deserialize(_read(path), params, state, inputs)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except Exception as error:
            self._warn(f"a graph in {path.parent} is compiled again: {_describe(error)}")
            return None

    def _store(self, path: Path, graph: Graph) -> None:
        try:
            if (data := self._capturer.serialize(graph)) is not None:
                write_bytes_atomically(path, _header(path, data) + data, mode=0o644)
                self._stored += 1
        except Exception as error:
            cause = f"a graph cannot be stored in {path.parent}: {_describe(error)}"
            self._failure = f"{cause}; see FERRULE_CACHE_DIR"
            self._warn(f"{self._failure}. Each start compiles it")

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            logger.warning("%s", message)


def _header(path: Path, data: bytes) -> bytes:
    checksum = sha256(path.name.encode())  # so that a file is of no use under another's name
    checksum.update(data)
    return f"ferrule graph {_VERSION} {checksum.hexdigest()}\n".encode()


def _read(path: Path) -> bytes:
    with path.open("rb") as file:
        # Loading a graph runs its code, so nobody else may have been able to write it.
        status = os.fstat(file.fileno())
        if status.st_uid not in (0, os.geteuid()):
            raise ValueError("its file belongs to another user")
        if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            raise ValueError("other users can write to its file")
        header, data = file.readline(), file.read()
    if header != _header(path, data):
        raise ValueError("its file is damaged, or is of another version")
    return data


def _describe(error: Exception) -> str:
    return str(getattr(error, "strerror", None) or error) or type(error).__name__
