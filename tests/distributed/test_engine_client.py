"""An engine process that hangs or fails, seen from its client. The engine needs no torch."""

import asyncio
import os
import signal
import sys
from contextlib import closing, contextmanager

import psutil
import pytest

from ferrule.core.request import Request
from ferrule.distributed import engine_messages as messages
from ferrule.distributed.engine_client import EngineClient, EngineError
from tests.distributed.groups import read_states, scripted_config
from tests.support.engines import greedy
from tests.support.servers import wait_until


@contextmanager
def started_engine(folder, script=None, **options):
    (metadata := folder / "scripted-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: scripted\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[ferrule]\nscripted = tests.distributed.scripted\n")
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), *sys.path])}
    with closing(EngineClient("ferrule.frontend.engine_main", "scripted", env)) as client:
        client.wait_for_device()
        client.load(scripted_config(folder, 1, script, **options), 0)
        client.send(messages.GrammarSetup(None, 1))
        client.wait_until_started()
        yield client, read_states(folder)[0]


def test_an_engine_that_dies_while_starting_is_reported():
    others = set(psutil.Process().children())
    with closing(EngineClient("ferrule.frontend.engine_main", "auto")) as client:
        (engine,) = set(psutil.Process().children()) - others
        engine.kill()
        with pytest.raises(EngineError, match=r"^the engine process was killed by signal 9"):
            client.wait_for_device()


def test_an_engine_may_idle_but_not_hang(tmp_path):
    async def idle_then_hang():
        reports = client.reports()
        assert isinstance(await anext(reports), messages.Answer)  # to a ping, after the timeout
        os.kill(state["pid"], signal.SIGSTOP)
        with pytest.raises(EngineError, match=r"not answered for 1 s \(--step-timeout-seconds\)"):
            async for _ in reports:
                pass
        # A stale reader would make the loop miss the events of the descriptor's next owner.
        assert not asyncio.get_running_loop().remove_reader(client._channel.inbox.fileno())

    with started_engine(tmp_path, step_timeout_seconds=1) as (client, state):
        assert not {"transformers", "tokenizers", "fastapi", "torch"} & set(state["modules"])
        asyncio.run(idle_then_hang())
        wait_until(lambda: not psutil.pid_exists(state["pid"]))


def test_an_error_in_a_step_is_reported_and_the_faulted_device_is_not_closed(tmp_path):
    # Checks that a faulted device is left open: closing it could kill the process too soon.
    script = {"fault": "raise", "moment": "step 0", "faulty_rank": 0}
    with started_engine(tmp_path, script) as (client, _):
        client.send(messages.Submit([Request(0, [1], greedy(1))], None))
        with pytest.raises(EngineError, match=r"^the engine failed: ZeroDivisionError: its own"):
            asyncio.run(anext(client.reports()))
    assert "closed" not in read_states(tmp_path)[0]
