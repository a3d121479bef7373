"""Starts and watches a child process: an engine, a tensor-parallel worker or a compile check.

The parent makes a `Child`, whose module calls `connect_to_parent`. Each then learns at once of the
other's exit: the parent receives `Exited`, and the child exits too.
"""

import ctypes
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NoReturn

from ferrule.distributed.channel import ChildChannel, Endpoints, ParentChannel
from ferrule.distributed.codec import Exited

KILL_TIMEOUT_SECONDS = 30
"""How long to wait for a killed child, whose device may be slow to free its memory."""
_MAX_TEMP_DIR_BYTES = 70  # a socket's whole path has about 100
_PR_SET_PDEATHSIG = 1


class Child:
    """A process that runs `python -m module *args` and is connected to `channel`.

    `options` go to `subprocess.Popen`. Make it before another thread receives from the channel.
    """

    def __init__(
        self,
        module: str,
        channel: ParentChannel[Any],
        args: Sequence[str] = (),
        child_id: int = 0,
        **options: Any,
    ) -> None:
        temp = tempfile.gettempdir()
        fits_address = temp.isprintable() and len(os.fsencode(temp)) <= _MAX_TEMP_DIR_BYTES
        self.folder = tempfile.mkdtemp(prefix="ferrule-", dir=temp if fits_address else "/tmp")
        """The sockets' folder. Its mode is 0700, so no other user can reach them."""
        self.exited = threading.Event()
        self._parent_pid = os.getpid()
        # -P keeps the working directory's files from shadowing modules.
        command = [sys.executable, "-P", "-m", module, *args, self.folder]
        started: Future[subprocess.Popen[bytes]] = Future()

        def spawn_and_wait() -> None:
            try:
                # In a group of its own, it leaves Ctrl-C to the parent, which may drain first.
                process = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, process_group=0, **options
                )
            except Exception as error:
                started.set_exception(error)
                return
            started.set_result(process)
            status = process.wait()
            shutil.rmtree(self.folder, ignore_errors=True)
            self.exited.set()
            channel.post(Exited(child_id, status))

        try:
            channel.bind(_endpoints(self.folder))
            # Linux kills the child when the thread that spawned it ends, so that thread must last.
            threading.Thread(target=spawn_and_wait, name=module, daemon=True).start()
            self.process = started.result()
        except BaseException:
            shutil.rmtree(self.folder, ignore_errors=True)
            raise

    def kill(self) -> None:
        """Kills the child and whatever it has forked. Thread-safe."""
        if self.process.returncode is None:  # else its id may be another's
            with suppress(ProcessLookupError, PermissionError):  # macOS refuses for a zombie
                os.killpg(self.process.pid, signal.SIGKILL)

    def stop(self, grace_seconds: float = 0) -> None:
        """Gives the child `grace_seconds` to exit, then kills it and waits for it."""
        if os.getpid() != self._parent_pid:  # a fork that exits runs its parent's finalizers
            return
        try:
            self.exited.wait(grace_seconds)
        finally:
            self.kill()
            self.exited.wait(KILL_TIMEOUT_SECONDS)
            if self.process.stderr:
                self.process.stderr.close()


def connect_to_parent(command_type: Any) -> ChildChannel[Any]:
    """Connects a child to its parent, and makes it exit with the parent. Call it first of all."""
    # systemd and Slurm signal every process of a job, and the server needs its children to drain.
    signal.signal(signal.SIGTERM, lambda *_: None)
    folder, parent_pid = sys.argv.pop(), os.getppid()

    def exit_now() -> NoReturn:
        shutil.rmtree(folder, ignore_errors=True)  # a parent that was killed could not
        os._exit(1)

    def exit_on_disconnect() -> None:
        channel.disconnected.poll()
        exit_now()

    try:
        channel: ChildChannel[Any] = ChildChannel(command_type, _endpoints(folder))
    except ConnectionError:
        exit_now()
    threading.Thread(target=exit_on_disconnect, name="parent watcher", daemon=True).start()
    if sys.platform == "linux":
        shutil.rmtree(folder, ignore_errors=True)  # there will be no time for it later
        die_with_parent(parent_pid)
    return channel


def die_with_parent(parent_pid: int) -> None:
    """Has Linux kill this process when its parent dies, even if it is stopped or holds the GIL."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        if os.getppid() != parent_pid:  # it died before the call
            os._exit(1)


def _endpoints(folder: str) -> Endpoints:
    return Endpoints(*(f"ipc://{folder}/{name}" for name in Endpoints._fields))
