"""Starts and stops the tensor-parallel workers of this node."""

import os
import sys
import tempfile
from dataclasses import replace
from time import monotonic
from typing import Any

from ferrule.core.contract.backend import Backend
from ferrule.core.plugins import Plugins
from ferrule.distributed.channel import ParentChannel
from ferrule.distributed.child import Child
from ferrule.distributed.placement import env_with_thread_limit
from ferrule.distributed.tensor_parallel.messages import Load
from ferrule.distributed.tensor_parallel.network import with_interfaces
from ferrule.distributed.tensor_parallel.plugin_set import plugin_sources

WORKER_MODULE = "ferrule.distributed.tensor_parallel.worker"
_EXIT_SECONDS = 3
_KILL_SECONDS = 2


class LocalWorkers:
    """The worker processes of this node. Each one's `child_id` is its rank."""

    def __init__(self, backend: Backend, plugins: Plugins) -> None:
        self._config, self._first = backend.config, backend.placement
        self._plugin_sources = plugin_sources(plugins)
        count = self._config.tensor_parallel_size // self._config.nnodes
        self.ranks = range(self._first.rank, self._first.rank + count)
        self.children: list[Child] = []
        self._store_path = ""

    def start(self, channel: ParentChannel[Any], module: str = WORKER_MODULE) -> None:
        """Starts a process for each rank. `module` calls `run_worker`."""
        env = with_interfaces(env_with_thread_limit(self._first.local_size), self._config)
        env["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
        # On Linux the workers are killed with this process, and nobody would be left to remove the
        # file in which they meet. So there it has no name, and they open it by its descriptor.
        with tempfile.TemporaryFile() as store:
            fd = store.fileno()
            for rank in self.ranks:
                child = Child(module, channel, [str(rank)], rank, env=env, pass_fds=[fd])
                self.children.append(child)
        is_linux = sys.platform == "linux"
        self._store_path = f"/proc/self/fd/{fd}" if is_linux else f"{self.children[0].folder}/store"

    def load_command(self, store_url: str | None = None) -> Load:
        """Returns the workers' first command. Without `store_url` they meet in a private file."""
        first = replace(self._first, rendezvous=store_url or f"file://{self._store_path}")
        return Load(self._config.model_dump_json(), first, self._plugin_sources)

    def stop(self, is_clean: bool) -> None:
        """Kills the workers, which is the only sure way out of a collective.

        On a clean end they have been sent `Shutdown`, and first get time to close their executors.
        """
        try:
            self.wait(_EXIT_SECONDS if is_clean else 0)
        finally:
            for child in self.children:
                child.kill()
            self.wait(_KILL_SECONDS)

    def wait(self, timeout: float) -> None:
        deadline = monotonic() + timeout
        for child in self.children:
            child.exited.wait(max(0, deadline - monotonic()))
