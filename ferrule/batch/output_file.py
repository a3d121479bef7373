"""A batch's output file, which is locked, appended to, and holds whole lines whenever it can."""

import fcntl
import logging
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from io import FileIO
from itertools import count

from ferrule.batch.errors import BatchFileError, os_errors_as
from ferrule.batch.result_line import ID_PREFIX, LINE_START, VERSION, ResultLine, decode_result

logger = logging.getLogger(__name__)

_HEAD_BYTES = 2**16

Span = tuple[int, int]
"""The offset and the length of a line."""


class OutputFile:
    """The file of results. One that is a pipe or a device is only written to, and never resumed."""

    def __init__(self, path: str) -> None:
        self.name = "standard output" if path == "-" else path
        with os_errors_as(self.name):
            self.is_resumable = path != "-" and (os.path.isfile(path) or not os.path.exists(path))
            if self.is_resumable:
                self._path = os.path.realpath(path)  # a rewrite must not replace a link
                self._file = self._open_locked()
            else:
                self._file = FileIO(os.dup(1) if path == "-" else path, "w")

    def results(self) -> Iterator[tuple[int, Span, ResultLine]]:
        """Yields the number, the span and the content of each line that an earlier run finished.

        Raises `BatchFileError` at any line that no run wrote, so that it is never overwritten.
        """
        if not self.is_resumable:
            return
        with os_errors_as(self.name), open(self._file.fileno(), "rb", closefd=False) as file:
            file.seek(0)
            for number in count(1):
                offset = file.tell()
                content = file.readline(_HEAD_BYTES)
                # Another program's file may be one line of any size.
                if not content.endswith(b"\n") and ID_PREFIX.encode() in content:
                    content += file.readline()
                if result := decode_result(content):
                    self._check_version(result)
                    yield number, (offset, len(content)), result
                elif not content or (_is_torn(content, offset) and not file.read(1)):
                    return
                elif content.strip():
                    raise BatchFileError(
                        f"{self.name} exists, and its line {number} is not a result of `ferrule "
                        "run-batch`. It was not changed; choose another --output-file"
                    )

    def keep_only(self, spans: Iterable[Span], *, are_a_prefix: bool) -> None:
        """Removes all but these lines, in a way that a kill at any moment cannot lose them."""
        if not self.is_resumable:
            return
        self._check_in_place()
        if are_a_prefix:
            with os_errors_as(self.name):
                self._file.truncate(sum(length for _, length in spans))
        else:
            with os_errors_as(f"{self.name} could not be copied without the lines to run again"):
                self._replace_with_copy(spans)
        with os_errors_as(self.name):
            size = self._file.seek(0, os.SEEK_END)
            if size and os.pread(self._file.fileno(), 1, size - 1) != b"\n":
                self._file.write(b"\n")

    def append(self, line: bytes) -> None:
        """Hands a line to the operating system, after which it outlives this process."""
        written = 0
        with os_errors_as(self.name):
            try:
                while written < len(line):
                    written += os.write(self._file.fileno(), line[written:])
            except OSError:
                if self.is_resumable:  # or a shorter line that still fits would follow half of one
                    self._file.truncate(self._file.seek(0, os.SEEK_END) - written)
                raise
        if self.is_resumable:
            self._check_in_place()

    def close(self) -> None:
        with os_errors_as(self.name), self._file:
            if self.is_resumable:
                os.fsync(self._file.fileno())

    def _open_locked(self) -> FileIO:
        with ExitStack() as stack:
            file = stack.enter_context(FileIO(self._path, "a+"))
            # The run that holds the lock may have replaced the file since it was opened here.
            if not _lock(file) or not _is_at(file, self._path):
                raise BatchFileError(f"{self.name} is being written by another `ferrule run-batch`")
            stack.pop_all()
        return file

    def _check_in_place(self) -> None:
        """An editor or `sed -i` saves a new file, and results written to the old one are lost."""
        with os_errors_as(self.name):
            if not _is_at(self._file, self._path):
                raise BatchFileError(f"{self.name} was replaced or removed during the run")

    def _replace_with_copy(self, spans: Iterable[Span]) -> None:
        # The name is fixed, so a copy that a kill left behind is removed by the next run.
        folder, name = os.path.split(self._path)
        copy_path = os.path.join(folder, f".{name}.ferrule-copy")
        _remove(copy_path)
        with ExitStack() as on_failure:
            flags = os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_EXCL
            copy = on_failure.enter_context(FileIO(os.open(copy_path, flags, 0o600), "a+"))
            on_failure.callback(_remove, copy_path)
            _lock(copy)
            shutil.copymode(self._path, copy_path)
            with open(copy.fileno(), "ab", closefd=False) as writer:
                for offset, length in spans:
                    writer.write(os.pread(self._file.fileno(), length, offset))
            os.fsync(copy.fileno())
            os.replace(copy_path, self._path)
            on_failure.pop_all()
        self._file.close()
        self._file = copy

    def _check_version(self, result: ResultLine) -> None:
        if result.version != VERSION:
            raise BatchFileError(
                f"{self.name} was written by another version of Ferrule, whose format is "
                f"{result.version} and not {VERSION}. Finish it with that version, or choose "
                "another --output-file"
            )


def _is_torn(content: bytes, offset: int) -> bool:
    """Whether this is the start of a line whose write was cut short."""
    if offset:
        content = content.rstrip(b"\0")  # what a power cut can leave of the last writes
    return not content.endswith(b"\n") and LINE_START.startswith(content[: len(LINE_START)])


def _is_at(file: FileIO, path: str) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), os.stat(path))
    except FileNotFoundError:
        return False


def _lock(file: FileIO) -> bool:
    """Takes the lock, or returns False if another process has it. It ends with the process."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:  # as on Lustre without its flock option
        logger.warning("the output cannot be locked (%s): start one run at a time", error.strerror)
    return True


def _remove(path: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path)
