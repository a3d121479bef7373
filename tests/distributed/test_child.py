"""A child process and its parent each learn of the other's exit, and leave no file behind."""

import os
import signal
import stat
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import psutil
import pytest

from ferrule.distributed.channel import ParentChannel
from ferrule.distributed.child import Child
from ferrule.distributed.codec import Exited
from tests.distributed.echo_child import Text
from tests.support.servers import TIMEOUT, has_exited, wait_until

ECHO = "tests.distributed.echo_child"
PARENT = f"""
import sys
from ferrule.distributed.channel import ParentChannel
from ferrule.distributed.child import Child
from {ECHO} import Text

platform, text = sys.argv[1:]
channel = ParentChannel(Text)
child = Child("{ECHO}", channel, [platform])
if text:
    channel.wait_for_children(1, child.exited.is_set)
    channel.send(Text(text))
    channel.receive()
print(child.process.pid, flush=True)
child.exited.wait()
"""


@pytest.fixture(autouse=True)
def temp_folder(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("t")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


def test_a_child_is_private_outlives_the_thread_that_made_it_and_reports_its_exit(temp_folder):
    def start():
        child = Child(ECHO, channel, [sys.platform], child_id=7)
        assert stat.S_IMODE(os.stat(child.folder).st_mode) == 0o700
        channel.wait_for_children(1, child.exited.is_set)
        channel.send(Text("first"))
        assert channel.receive(TIMEOUT) == Text("first")
        return child

    with closing(ParentChannel(Text | Exited)) as channel:
        with ThreadPoolExecutor(1) as thread:
            child = thread.submit(start).result()
        child.process.terminate()  # as systemd does, to every process of a service
        assert channel.receive(0.2) is None
        channel.send(Text("second"))
        assert channel.receive(TIMEOUT) == Text("second")
        child.stop()
        assert channel.receive(TIMEOUT) == Exited(7, -signal.SIGKILL)
    assert list(temp_folder.iterdir()) == []


@pytest.mark.parametrize("name", ["long" * 20, "\udcff"], ids=["long", "not UTF-8"])
def test_a_temp_folder_that_cannot_hold_a_socket_is_passed_over(monkeypatch, name):
    monkeypatch.setattr(tempfile, "tempdir", f"/{name}")
    with closing(ParentChannel(Exited)) as channel:
        Child(ECHO, channel, [sys.platform]).stop()


on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a death signal")


@pytest.mark.parametrize(
    ("platform", "text"),
    [
        pytest.param("linux", "hang", id="holding the GIL", marks=on_linux),
        pytest.param(sys.platform, "", id="still starting"),
        pytest.param("darwin", "idle", id="without a death signal"),
    ],
)
def test_a_child_dies_with_a_parent_that_is_killed(temp_folder, platform, text):
    command = [sys.executable, "-c", PARENT, platform, text]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as parent:
        child = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
    try:
        wait_until(lambda: has_exited(child))
    finally:
        with suppress(psutil.NoSuchProcess):
            child.kill()
    assert list(temp_folder.iterdir()) == []


def test_a_fork_of_the_parent_does_not_stop_the_child():
    # A fork that exits runs its parent's finalizers.
    fork = "if os.fork() == 0: child.stop(); os._exit(0)\nos.wait()\nprint(child.exited.wait(0.1))"
    program = PARENT.replace("child.exited.wait()", f"import os\n{fork}")
    command = [sys.executable, "-c", program, sys.platform, "idle"]
    assert subprocess.check_output(command, timeout=20).split()[-1] == b"False"


@on_linux
def test_a_child_whose_parent_died_before_the_death_signal_was_set_exits():
    program = "from ferrule.distributed.child import die_with_parent; die_with_parent(-1)"
    process = subprocess.run([sys.executable, "-c", program], capture_output=True)
    assert (process.returncode, process.stderr) == (1, b"")
