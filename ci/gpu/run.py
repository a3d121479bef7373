"""Runs each step of `ci/gpu.sh` in its own process, and records its result as soon as it ends.

It needs only the standard library.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ci.gpu.offline_install import ROOT, expose_checkout, fetch_wheels, install_missing

RESULTS_VERSION = 1
PART_SECONDS = 470
PARTS = {
    1: {
        "machine": 45,
        "self-check": 90,
        "reference": 90,
        "decode-8b": 115,
        "decode-1b": 55,
        "throughput": 75,
    },
    2: {
        "tune": 130,
        "decode-1b-tuned": 45,
        "decode-1b-plain": 50,
        "attention": 50,
        "experts": 65,
        "int8": 60,
        "sampling": 70,
    },
    3: {
        "tests": 140,
        "conformance": 110,
        "sanitizer": 80,
        "nccl": 25,
        "fault": 30,
        "start-up": 85,
    },
    4: {"quantized-tests": 110, "quantized-reference": 160, "quantized-decode-8b": 200},
    5: {"family-tests": 100, "family-reference": 230, "decode-hybrid": 70, "family-sanitizer": 70},
}
"""Each part's steps and their seconds, most valuable first. Unused time goes to the next step."""
BY_NAME_ONLY = (
    *("self-check-int4", "self-check-fp8", "throughput-transformers", "op-times"),
    *("conformance-ops", "conformance-engines"),
)
TESTS = {
    "tests": ["runtime", "engine", "self_check", "kernels"],
    "quantized-tests": ["quantized"],
    "family-tests": ["moe", "latent", "recurrent"],
}
"""The files of `tests/backends/cuda` that each step runs."""
_OTHER_TIERS = "packaging models graphs memory sampling engine flags pooling precision collectives"
CONFORMANCE = {
    # bfloat16 is the backend's default, and naming it spares compiling each kernel for float32.
    "conformance": ["--profile=small", "--dtype=bfloat16"],
    # The full profile compiles many kernels, so it runs in two halves of a part's time each.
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

    def command(self, name: str) -> list[str]:
        python, device = [sys.executable, "-m"], "cuda-emulated" if self.dry_run else "cuda"
        if name in TESTS:
            pytest = [*python, "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
            pytest += ["-p", "no:tests.support.shared_servers"]  # it imports the `dev` extra
            if self.dry_run:  # the test suite runs them all on the emulated GPU
                return [*pytest, "tests/backends/cuda/test_runtime.py"]
            files = [f"tests/backends/cuda/test_{each}.py" for each in TESTS[name]]
            return [*pytest, "-n", "6", *files]  # they mostly wait for the compiler
        if name in CONFORMANCE:
            flags = ["--device", device, "--report", str(self.results / f"{name}.json")]
            flags += ["--only=packaging"] if self.dry_run else CONFORMANCE[name]
            return [*python, "ferrule", "conformance", *flags]
        step = [*python, "ci.gpu.steps", "dry" if self.dry_run else "full", str(self.results), name]
        if name.endswith("sanitizer") and not self.dry_run:
            # Without the allocator's cache, each tensor has bounds of its own.
            tool = shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer"
            flags = ["--error-exitcode=1", "--report-api-errors=no"]  # libraries make harmless ones
            return ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", tool, *flags, *step]
        return step

    def run(self, name: str, deadline: float) -> bool:
        """Runs one step and returns whether it passed. Each JSON line it prints is a figure."""
        start = time.monotonic()
        with tempfile.TemporaryFile("w+", errors="replace") as output:
            process = subprocess.Popen(
                self.command(name),
                cwd=ROOT,
                env=self.environment,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
            try:
                code = process.wait(None if self.dry_run else max(0, deadline - start))
                outcome = "failed" if code else "passed"
            except subprocess.TimeoutExpired:
                outcome = "timed out"
            finally:
                with suppress(ProcessLookupError):  # its children too, which may hold the GPU
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
            output.seek(0)
            lines = output.readlines()
        figure_lines = [
            line for line in lines if line.startswith('{"figure"') and line.endswith("}\n")
        ]
        elapsed, figures = round(time.monotonic() - start, 1), list(map(json.loads, figure_lines))
        record = {"version": RESULTS_VERSION, "step": name, "outcome": outcome, "seconds": elapsed}
        with (self.results / "results.jsonl").open("a") as file:
            file.write(json.dumps(record | {"figures": figures}) + "\n")
        with (self.results / "log.txt").open("a") as file:
            file.write("".join([f"=== {name}\n", *lines]))
        shown = [f"  {line[:200].rstrip()}\n" for line in figure_lines]
        shown += [] if outcome == "passed" else lines[-25:]
        print("".join([f"{name}: {outcome} in {elapsed} s\n", *shown]), end="", flush=True)
        return outcome == "passed"


def schedule(parts: list[int], only: list[str]) -> list[tuple[str, int]]:
    """Returns the steps to run, each with its deadline in seconds from the start."""
    if only:
        return [(name, PART_SECONDS) for name in only]
    steps, end = [], 0
    for part in parts or PARTS:
        for name, seconds in PARTS[part].items():
            steps.append((name, end := end + seconds))
    return steps


def main() -> int:
    parser = argparse.ArgumentParser(prog="ci/gpu.sh")
    parser.add_argument("results", nargs="?", type=Path, default=Path("gpu-results"))
    parser.add_argument("--part", action="append", type=int, default=[], choices=PARTS)
    names = [*(name for steps in PARTS.values() for name in steps), *BY_NAME_ONLY]
    parser.add_argument("--only", action="append", default=[], choices=names, metavar="STEP")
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
            "FERRULE_CACHE_DIR": str(Path(folder, "cache")),
        }
        steps = StepRunner(options.results.resolve(), environment, options.dry_run)
        planned, start = schedule(options.part, options.only), time.monotonic()
        passed = [steps.run(name, start + end) for name, end in planned]
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
