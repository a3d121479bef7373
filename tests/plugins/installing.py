"""Installs plugins with pip into a temporary folder, and runs Python with it on the path."""

import os
import subprocess
import sys


def pip_install(target, *projects, cwd=None):
    offline = ["--no-deps", "--no-build-isolation", "--no-index", "--disable-pip-version-check"]
    arguments = ["install", *offline, "--target", target, *projects]
    done = run_python(target, "-m", "pip", *arguments, cwd=cwd)
    assert done.returncode == 0, done.stdout + done.stderr
    return target


def run_python(target, *arguments, **options):
    environment = os.environ | {"PYTHONPATH": str(target), "COLUMNS": "250", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, **options)


def run_ferrule(target, *arguments, **options):
    return run_python(target, "-m", "ferrule", *arguments, **options)
