"""Matches the lines of a batch's input with the results of earlier runs, on disk."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager

from ferrule.batch.errors import BatchFileError
from ferrule.batch.input_file import InputFile
from ferrule.batch.output_file import OutputFile
from ferrule.batch.request_line import CustomId, RequestLine, bad_line

# `key` is a custom_id as JSON. A line has none if its id is unreadable or taken by line `first`.
_SCHEMA = """
PRAGMA journal_mode = OFF;
PRAGMA temp_store = FILE;
CREATE TABLE requests (number INTEGER PRIMARY KEY, start, key TEXT UNIQUE, digest, first);
CREATE TABLE results (number INTEGER PRIMARY KEY, start, length, key TEXT UNIQUE, digest, model);
"""
_STALE = """
FROM results LEFT JOIN requests USING (key)
WHERE results.digest IS NOT requests.digest OR model != ?
"""
_PENDING = "FROM requests WHERE NOT EXISTS (SELECT 1 FROM results WHERE key = requests.key)"


class BatchIndex:
    """Knows which lines repeat a `custom_id`, and which have a result.

    Only successes count as results. A line that failed is run again, since the cause may have been
    the engine, a limit that has been raised, or a mistake that has been mended.
    """

    def __init__(self, database: sqlite3.Connection, source: InputFile, output: OutputFile) -> None:
        self._database = database
        self._source = source
        self._output = output
        database.executescript(_SCHEMA)
        self._add_results()  # first, since it may refuse the file
        self._add_requests()

    def count_lines(self) -> int:
        return self._number("SELECT count(*) FROM requests")

    def count_pending(self) -> int:
        return self._number(f"SELECT count(*) {_PENDING}")

    def describe_stale(self, fingerprint: str) -> str | None:
        """Says how many results do not answer the input with this model, and why one does not."""
        if not (num_stale := self._number(f"SELECT count(*) {_STALE}", fingerprint)):
            return None
        key, number, model = self._database.execute(
            f"SELECT key, requests.number, model {_STALE} ORDER BY results.number LIMIT 1",
            [fingerprint],
        ).fetchone()
        if model != fingerprint:
            reason = "was made by another model, or with other flags that change replies"
        elif number is None:
            reason = f"has no request in {self._source.name}"
        else:
            reason = f"answers an earlier version of line {number} of {self._source.name}"
        amount = "a stale result" if num_stale == 1 else f"{num_stale:,} stale results"
        return f"{self._output.name} holds {amount}: the one for {key:.100} {reason}"

    def forget_stale(self, fingerprint: str) -> None:
        self._database.execute(
            f"DELETE FROM results WHERE number IN (SELECT results.number {_STALE})", [fingerprint]
        )

    def prune_output(self) -> None:
        """Leaves only the results in the output: no failure, torn line or forgotten result."""
        gaps = self._number("SELECT coalesce(max(start + length) - sum(length), 0) FROM results")
        spans = self._database.execute("SELECT start, length FROM results ORDER BY number")
        self._output.keep_only(spans, are_a_prefix=not gaps)

    def pending_lines(self) -> Iterator[RequestLine]:
        """Yields the lines that have no result, in the input's order."""
        query = f"SELECT start, number, digest, first {_PENDING} ORDER BY number"
        for start, number, digest, first in self._database.execute(query):
            line = self._source.read_again(start, number, digest)
            if first is not None:
                # Its error has no custom_id, or it would hide the answer from a reader's dict.
                reason = f"custom_id: {_key(line.custom_id):.100} is already used by line {first}"
                line = bad_line(number, "duplicate_custom_id", reason)
            yield line

    def _add_requests(self) -> None:
        insert = "INSERT OR IGNORE INTO requests VALUES (?, ?, ?, ?, ?)"
        for start, line in self._source.lines():
            key, digest = None if line.custom_id is None else _key(line.custom_id), line.digest()
            if not self._database.execute(insert, [line.number, start, key, digest, None]).rowcount:
                first = self._number("SELECT number FROM requests WHERE key = ?", key)
                self._database.execute(insert, [line.number, start, None, digest, first])

    def _add_results(self) -> None:
        insert = "INSERT OR IGNORE INTO results VALUES (?, ?, ?, ?, ?, ?)"
        for number, span, result in self._output.results():
            key = _key(result.custom_id)
            row = [number, *span, key, result.digest, result.fingerprint]
            if result.succeeded and not self._database.execute(insert, row).rowcount:
                first = self._number("SELECT number FROM results WHERE key = ?", key)
                raise BatchFileError(
                    f"lines {first} and {number} of {self._output.name} both answer {key:.100}; "
                    "remove one of them"
                )

    def _number(self, query: str, *parameters: object) -> int:
        return int(self._database.execute(query, parameters).fetchone()[0])


@contextmanager
def build_index(source: InputFile, output: OutputFile) -> Iterator[BatchIndex]:
    """Reads both files into a temporary database, of which memory holds only a cache of 2 MB."""
    try:
        # Without a name, SQLite unlinks the file as it makes it, so a kill leaves nothing behind.
        with closing(sqlite3.connect("")) as database:
            yield BatchIndex(database, source, output)
    except sqlite3.OperationalError as error:
        raise BatchFileError(
            f"the temporary index of the batch failed: {error}; TMPDIR chooses its folder"
        ) from None


def _key(custom_id: CustomId | None) -> str:
    return json.dumps(custom_id)
