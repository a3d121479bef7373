"""Configures groups of workers that run the `scripted` plugin, and reads what they saved."""

import json
import socket

import psutil

from ferrule.core.plugins import Plugins
from tests.distributed import scripted
from tests.support.device_free import device_free_config


def scripted_plugins():
    plugins = Plugins()
    plugins.add("tests:scripted", scripted)
    return plugins


def scripted_config(folder, size=2, script=None, **options):
    script = {"folder": str(folder), **(script or {})}
    return device_free_config(
        device="scripted", backend_options=script, tensor_parallel_size=size, **options
    )


def read_states(folder):
    return [json.loads(path.read_text()) for path in sorted(folder.glob("rank-*.json"))]


def live_workers(folder):
    """Returns the ids of the workers that still exist. Zombies count: a parent must reap."""
    pids = [each["pid"] for each in read_states(folder)]
    assert pids
    return list(filter(psutil.pid_exists, pids))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
