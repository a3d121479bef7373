"""Times a step whose ranks do nothing: sending its plan to them all, and hearing back from all.

With --nnodes 2 the second node is a process on this machine, reached over loopback.
"""

import argparse
import socket
import subprocess
import sys
from contextlib import closing
from importlib import import_module
from pathlib import Path
from statistics import quantiles
from time import perf_counter

from ferrule.backends import sdk
from ferrule.distributed.codec import encode
from ferrule.distributed.launch import launch_engine
from ferrule.distributed.tensor_parallel import messages


class NullExecutor(sdk.Executor, sdk.PendingStep):
    """An executor that computes nothing."""

    def load(self):
        pass

    def plan_memory(self):
        return sdk.MemoryPlan(1, 1)

    def allocate(self, num_blocks, max_model_len):
        pass

    def submit(self, plan):
        self._rows = len(plan.sampled_rows)
        return self

    def result(self):
        return sdk.StepOutput([[1000]] * self._rows)

    warm_up = close = load


class NullBackend(sdk.Backend):
    """The backend of `NullExecutor`."""

    name = "none"
    contract_version = 1

    @classmethod
    def probe(cls):
        return sdk.Probe(available=True, detail="")

    def capabilities(self):
        return sdk.Capabilities(collectives=True)

    def create_executor(self, plugins, rank):
        return NullExecutor()


@sdk.hookimpl
def ferrule_register_backends():
    return [NullBackend]


def plans():
    for rows in (1, 256):
        generation = tuple(sdk.Row(10_000 + slot, slot, 1000, 1) for slot in range(rows))
        yield f"decode, {rows} rows", sdk.StepPlan(generation=generation)
    tokens, blocks = tuple(range(1000, 9192)), tuple(range(512))
    admission = sdk.Admission(0, 0, tokens, len(tokens), blocks, sdk.SamplingParams(), seed=0)
    row = sdk.Row(0, 0, 0, len(tokens))
    yield "a prompt of 8,192 tokens", sdk.StepPlan((admission,), last_chunks=(row,))


def report(executor):
    for name, plan in plans():
        times = []
        for _ in range(1000):
            began = perf_counter()
            executor.submit(plan).result()
            times.append(1e3 * (perf_counter() - began))
        cuts, size = quantiles(times, n=100), len(encode(messages.Submit(0, plan)))
        print(f"{name}: {size} bytes, median {cuts[49]:.2f} ms, 99th percentile {cuts[98]:.2f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nnodes", type=int, choices=(1, 2), default=1)
    parser.add_argument("--join", type=int, metavar="PORT", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = arguments.join or free.getsockname()[1]
    sizes = {"dtype": "float32", "vocab_size": 2, "max_length": 2}
    config = sdk.EngineConfig(
        model="none",
        device=NullBackend.name,
        spec=sdk.ModelSpec(architecture="none", config={}, weight_files=(), **sizes),
        tensor_parallel_size=2,
        nnodes=arguments.nnodes,
        node_rank=bool(arguments.join),
        master_port=port,
    )
    plugins = sdk.Plugins()
    plugins.add("no-device", import_module(Path(__file__).stem))
    if arguments.join:
        from ferrule.distributed.tensor_parallel.headless import run_headless

        run_headless(config, plugins, drain_seconds=0)
        return
    command = [sys.executable, *sys.argv, "--join", str(port)]
    others = [subprocess.Popen(command) for _ in range(arguments.nnodes - 1)]
    with closing(launch_engine(config, plugins)) as engine:
        report(engine.executor)
    for other in others:
        other.wait()


if __name__ == "__main__":
    main()
