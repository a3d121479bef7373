"""Reads a batch's input file one line at a time, within a limit on a line's length."""

import codecs
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from typing import IO

from ferrule.batch.errors import BatchFileError, os_errors_as
from ferrule.batch.request_line import RequestLine, bad_line, parse_line

_SAMPLE_BYTES = 2**16


class InputFile:
    """A seekable file of requests."""

    def __init__(self, name: str, file: IO[bytes], max_line_bytes: int) -> None:
        self.name = name
        self._file = file
        self._max_line_bytes = max_line_bytes

    def lines(self) -> Iterator[tuple[int, RequestLine]]:
        """Yields each line that is not blank, after its offset. Blank lines are numbered too."""
        with os_errors_as(self.name):
            self._file.seek(0)
            for number in count(1):
                offset = self._file.tell()
                if line := self._read_line(number):
                    yield offset, line
                elif self._file.tell() == offset:
                    return

    def read_again(self, offset: int, number: int, digest: str) -> RequestLine:
        """Returns a line that `lines` yielded, or raises if the file no longer holds it there."""
        with os_errors_as(self.name):
            self._file.seek(offset)
            line = self._read_line(number)
        if line is None or line.digest() != digest:
            raise BatchFileError(f"{self.name} changed during the run, at line {number}")
        return line

    def _read_line(self, number: int) -> RequestLine | None:
        limit = self._max_line_bytes + 1
        content = self._file.readline(limit)
        if len(content) == limit and not content.endswith(b"\n"):
            while content and not content.endswith(b"\n"):
                content = self._file.readline(_SAMPLE_BYTES)
            reason = f"it is longer than {self._max_line_bytes} bytes (--max-body-bytes)"
            return bad_line(number, "line_too_long", reason)
        content = content.removeprefix(codecs.BOM_UTF8)  # files joined by `cat` have several
        return parse_line(number, content) if content.strip() else None


@contextmanager
def open_input(path: str, max_line_bytes: int) -> Iterator[InputFile]:
    """Opens the input, and refuses one that is not JSON Lines. A pipe is copied to a file first."""
    name = "standard input" if path == "-" else path
    with ExitStack() as stack:
        with os_errors_as(name):
            file: IO[bytes] = stack.enter_context(
                open(0 if path == "-" else path, "rb", closefd=path != "-")
            )
        if not file.seekable():
            with os_errors_as(f"the temporary copy of {name}"):
                pipe, file = file, stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(pipe, file)
                file.flush()
        with os_errors_as(name):
            problem = _describe_other_format(file)
        if problem:
            raise BatchFileError(f"{name} {problem}")
        yield InputFile(name, file, max_line_bytes)


def _describe_other_format(file: IO[bytes]) -> str | None:
    """Names the format of a file in which every line would fail for the same reason."""
    file.seek(max(0, file.seek(0, os.SEEK_END) - _SAMPLE_BYTES))
    tail = file.read(_SAMPLE_BYTES).rstrip()
    file.seek(0)
    head = file.read(_SAMPLE_BYTES)
    if head.startswith(b"\x1f\x8b"):
        return "is compressed; unpack it, or pipe it in: zcat FILE | ferrule run-batch -i - ..."
    if not (encoding := json.detect_encoding(head)).startswith("utf-8"):
        return f"is in {encoding[:6].upper()}; save it as UTF-8"
    head = head.removeprefix(codecs.BOM_UTF8).lstrip()
    if head.startswith(b"[") and tail.endswith(b"]"):
        return "is a JSON array; put one request on each line, as `jq -c '.[]'` does"
    if re.match(rb'\{\s*\n\s*"', head):
        return "spreads a request over several lines; put one on each line, as `jq -c .` does"
    if b"\n" not in head and re.search(rb"\}\r+\{", head):
        return "ends its lines with CR alone; save it with LF or CRLF"
    return None
