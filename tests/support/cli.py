"""Runs the `ferrule` command inside the test's process."""

import io
from contextlib import redirect_stderr, redirect_stdout
from types import SimpleNamespace

from ferrule.cli import run


def run_cli(*arguments, catch=()):
    """Returns the `exit_code`, the `output` of both streams, and any `exception` of type `catch`.

    Any other exception is raised, including a `FerruleError` that the real command would print.
    """
    output, exception = io.StringIO(), None
    with redirect_stdout(output), redirect_stderr(output):
        try:
            exit_code = run(list(map(str, arguments)))
        except SystemExit as stop:
            exit_code = stop.code
        except catch as error:
            exit_code, exception = 1, error
    return SimpleNamespace(exit_code=exit_code, output=output.getvalue(), exception=exception)
