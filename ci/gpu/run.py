"""Runs each step of `ci/gpu.sh` in its own process, and records its result as soon as it ends.

A part's steps run at once, since they mostly wait for the compiler. They share a lock, and a step
takes it for itself while it measures time. This file needs only the standard library.
"""

import argparse
import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from threading import Lock
from typing import IO

from ci.gpu.offline_install import ROOT, expose_checkout, fetch_wheels, install_missing

RESULTS_VERSION = 1
PARTS = {
    1: [
        *("tests", "reference", "quantized-reference", "family-reference"),
        *("sanitizer", "family-sanitizer", "nccl", "fault"),
    ],
    2: [
        *("machine", "decode-8b", "decode-8b-int4", "decode-8b-fp8"),
        *("decode-1b", "decode-1b-pdl", "attention"),
    ],
    3: ["throughput", "experts", "int8", "decode-hybrid"],
    4: ["conformance", "self-check", "start-up"],
}
"""Each part's steps, which together fit a GPU of 80 GB."""
BY_NAME_ONLY = (
    *("self-check-int4", "self-check-fp8", "tune", "throughput-transformers", "op-times"),
    *("conformance-ops", "conformance-engines"),
)
_TESTS = "engine", "self_check", "runtime", "kernels", "quantized", "moe", "latent", "recurrent"
"""The files of `tests/backends/cuda` that can run on a GPU."""
_OTHER_TIERS = "packaging models graphs memory sampling engine flags pooling precision collectives"
CONFORMANCE = {
    # bfloat16 is the backend's default, and naming it spares compiling each kernel for float32.
    "conformance": ["--profile=small", "--dtype=bfloat16"],
    # The full profile compiles many kernels, so it runs in two halves.
    "conformance-ops": ["--only=ops", "--only=attention"],
    "conformance-engines": [f"--only={tier}" for tier in _OTHER_TIERS.split()],
}
"""The flags of each step that runs the suite."""


@dataclass
class StepRunner:
    """Starts the steps' processes, and appends their figures and output to the results folder."""

    results: Path
    environment: dict[str, str]
    dry_run: bool
    _recording: Lock = field(default_factory=Lock, init=False)

    def command(self, name: str, lock: int) -> list[str]:
        python, device = [sys.executable, "-m"], "cuda-emulated" if self.dry_run else "cuda"
        if name == "tests":
            pytest = [*python, "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
            pytest += ["-p", "no:tests.support.shared_servers"]  # it imports the `dev` extra
            if self.dry_run:  # the test suite runs them all on the emulated GPU
                return [*pytest, "tests/backends/cuda/test_runtime.py"]
            files = [f"tests/backends/cuda/test_{each}.py" for each in _TESTS]
            return [*pytest, "-n", "10", *files]
        if name in CONFORMANCE:
            flags = ["--device", device, "--report", str(self.results / f"{name}.json")]
            flags += ["--only=packaging"] if self.dry_run else CONFORMANCE[name]
            return [*python, "ferrule", "conformance", *flags]
        size = "dry" if self.dry_run else "full"
        step = [*python, "ci.gpu.steps", size, str(self.results), f"--lock={lock}", name]
        if name.endswith("sanitizer") and not self.dry_run:
            # Without the allocator's cache, each tensor has bounds of its own.
            tool = shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer"
            flags = ["--error-exitcode=1", "--report-api-errors=no"]  # libraries make harmless ones
            return ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", tool, *flags, *step]
        return step

    def run_together(self, names: list[str], seconds: float) -> bool:
        """Runs the steps at once, for up to `seconds`, and returns whether all passed."""
        with tempfile.NamedTemporaryFile() as file, ThreadPoolExecutor(len(names)) as threads:
            locks = [open(file.name) for _ in names]  # noqa: SIM115 (`_run` closes each)
            for lock in locks:  # before any step starts, or the first could measure too soon
                fcntl.flock(lock, fcntl.LOCK_SH)
            return all(list(threads.map(self._run, names, locks, [seconds] * len(names))))

    def _run(self, name: str, lock: IO[str], seconds: float) -> bool:
        """Runs one step and returns whether it passed. Each JSON line it prints is a figure."""
        start = time.monotonic()
        with tempfile.TemporaryFile("w+", errors="replace") as output:
            with lock:  # the step inherits it, and so holds it until it exits
                process = subprocess.Popen(
                    self.command(name, lock.fileno()),
                    cwd=ROOT,
                    env=self.environment,
                    stdout=output,
                    stderr=subprocess.STDOUT,
                    start_new_session=True,
                    pass_fds=[lock.fileno()],
                )
            try:
                code = process.wait(seconds)
                outcome = "failed" if code else "passed"
            except subprocess.TimeoutExpired:
                outcome = "timed out"
                process.send_signal(signal.SIGINT)  # so that it says where it was
                with suppress(subprocess.TimeoutExpired):
                    process.wait(5)
            finally:
                with suppress(ProcessLookupError):  # its children too, which may hold the GPU
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
            output.seek(0)
            lines = output.readlines()
        with self._recording:
            self._record(name, outcome, round(time.monotonic() - start, 1), lines)
        return outcome == "passed"

    def _record(self, name: str, outcome: str, elapsed: float, lines: list[str]) -> None:
        figure_lines = [
            line for line in lines if line.startswith('{"figure"') and line.endswith("}\n")
        ]
        figures = list(map(json.loads, figure_lines))
        record = {"version": RESULTS_VERSION, "step": name, "outcome": outcome, "seconds": elapsed}
        with (self.results / "results.jsonl").open("a") as file:
            file.write(json.dumps(record | {"figures": figures}) + "\n")
        with (self.results / "log.txt").open("a") as file:
            file.write("".join([f"=== {name}\n", *lines]))
        shown = [f"  {line[:200].rstrip()}\n" for line in figure_lines]
        shown += [] if outcome == "passed" else lines[-25:]
        print("".join([f"{name}: {outcome} in {elapsed} s\n", *shown]), end="", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(prog="ci/gpu.sh")
    parser.add_argument("results", nargs="?", type=Path, default=Path("gpu-results"))
    parser.add_argument("--part", action="append", type=int, default=[], choices=PARTS)
    names = [*(name for steps in PARTS.values() for name in steps), *BY_NAME_ONLY]
    parser.add_argument("--only", action="append", default=[], choices=names, metavar="STEP")
    parser.add_argument("--seconds", type=float, default=470, help="the limit for each part")
    parser.add_argument("--dry-run", action="store_true", help="on the emulated GPU")
    parser.add_argument("--wheels", type=Path, default=ROOT / "gpu-wheels")
    parser.add_argument(
        "--prepare", nargs="?", const="3.12", metavar="PYTHON", help="fetch wheels for that version"
    )
    options = parser.parse_args()
    if options.prepare:
        fetch_wheels(options.wheels, options.prepare)
        return 0
    options.results.mkdir(parents=True, exist_ok=True)

    with tempfile.TemporaryDirectory() as folder:
        (site := Path(folder, "site")).mkdir()
        install_missing(options.wheels, site)
        expose_checkout(site)
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join([str(site), os.environ.get("PYTHONPATH", str(ROOT))]),
            "PYTHONUNBUFFERED": "1",
            "TRITON_INTERPRET": str(int(options.dry_run)),
            "HF_HUB_OFFLINE": "1",
            "OMP_NUM_THREADS": "2",  # each step would start a thread for every core
            "FERRULE_CACHE_DIR": str(Path(folder, "cache")),
        }
        steps = StepRunner(options.results.resolve(), environment, options.dry_run)
        parts = [options.only] if options.only else [PARTS[n] for n in options.part or PARTS]
        passed = [steps.run_together(names, options.seconds) for names in parts]
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
