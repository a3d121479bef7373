"""The ranks of this machine: starts them, carries their messages, and sees that none is left."""

import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from time import monotonic

from ferrule.distributed.tensor_parallel import messages

RANK_PROGRAM = "ferrule.distributed.tensor_parallel.rank"


class _Process:
    def __init__(self, program: str, folder: str, environment: Mapping[str, str]) -> None:
        self.socket, theirs = socket.socketpair()
        self.lifeline, their_lifeline = socket.socketpair()
        with theirs, their_lifeline:
            descriptors = theirs.fileno(), their_lifeline.fileno()
            self.child = subprocess.Popen(
                [sys.executable, "-P", "-m", program, *map(str, descriptors), folder],
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                env=environment,
                process_group=0,  # Ctrl-C is for the caller, who may carry on afterwards
            )
        for end in (self.socket, self.lifeline):
            end.setblocking(True)  # whatever `socket.setdefaulttimeout` was given
        self.connection = Connection(os.dup(self.socket.fileno()))

    def fate(self) -> str:
        try:
            code = self.child.wait(timeout=1)
        except subprocess.TimeoutExpired:  # a device may take long to let go of its memory
            return "its process died"
        if code >= 0:
            return f"its process exited with status {code}"
        hint = ", as happens when memory runs out" if -code == signal.SIGKILL else ""
        return f"its process was killed by signal {-code}{hint}"


class RankProcesses:
    """`on_report` is given each encoded report, on a thread of that rank. A death is a `Failed`."""

    def __init__(self, on_report: Callable[[bytes], None]) -> None:
        self._on_report = on_report
        self._processes: list[_Process] = []
        self._readers: list[threading.Thread] = []
        self._is_ending = False

    def start(
        self,
        assignments: Iterable[messages.Assignment],
        folder: str,
        environment: Mapping[str, str],
        program: str = RANK_PROGRAM,
    ) -> None:
        """The ranks remove `folder` when they leave, since a parent that is killed cannot."""
        listed = list(assignments)
        for _ in listed:
            self._processes.append(_Process(program, folder, environment))
        for process, assignment in zip(self._processes, listed, strict=True):
            with suppress(OSError):  # it has died already, which its reader reports
                process.connection.send_bytes(messages.encode(assignment))
            arguments = process, assignment.placement.rank
            reader = threading.Thread(target=self._read, args=arguments, name="rank", daemon=True)
            reader.start()
            self._readers.append(reader)

    def send(self, command: bytes) -> None:
        """To every rank. It waits while one does not read, until that one is killed."""
        for process in self._processes:
            with suppress(OSError):
                process.connection.send_bytes(command)

    def ask_status(self) -> None:
        for process in self._processes:
            with suppress(OSError):
                process.lifeline.send(b"?")

    def kill(self) -> None:
        """The only sure way out of a collective. Any thread may call it."""
        self._is_ending = True
        for process in self._processes:
            process.child.kill()

    def wait(self, seconds: float) -> None:
        deadline = monotonic() + seconds
        for process in self._processes:
            with suppress(subprocess.TimeoutExpired):
                process.child.wait(max(0, deadline - monotonic()))

    def stop(self, patience: float) -> None:
        """The ranks get that many seconds to close their executors."""
        self._is_ending = True
        try:
            for process in self._processes:
                with suppress(OSError):
                    process.socket.shutdown(socket.SHUT_WR)
            self.wait(patience)
        finally:
            self.kill()
            for process in self._processes:
                process.child.wait()

    def close(self) -> None:
        """After `stop`, and once nothing can `send`: a closed descriptor's number is reused."""
        for process in self._processes:
            with suppress(OSError):  # wakes its reader, even if a grandchild holds the other end
                process.socket.shutdown(socket.SHUT_RDWR)
        for reader in self._readers:
            if reader is not threading.current_thread():
                reader.join()
        for process in self._processes:
            for end in (process.connection, process.socket, process.lifeline):
                end.close()

    def _read(self, process: _Process, rank: int) -> None:
        with suppress(EOFError, OSError):
            while True:
                self._on_report(process.connection.recv_bytes())
        fate = process.fate()  # also reaps it
        if not self._is_ending:
            self._on_report(messages.encode(messages.Failed(rank, fate)))
