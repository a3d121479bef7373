"""Runs the `ferrule` command inside the test's process."""

from types import SimpleNamespace

from typer.testing import CliRunner

from ferrule.cli import app


def run_cli(*arguments, catch=()):
    """Returns the `exit_code`, the `output` of both streams, and any `exception` of type `catch`.

    Any other exception is raised, including a `FerruleError` that the real command would print.
    """
    result = CliRunner().invoke(app, list(map(str, arguments)))
    error = None if isinstance(result.exception, SystemExit) else result.exception
    if error is not None and not isinstance(error, catch):
        raise error
    return SimpleNamespace(exit_code=result.exit_code, output=result.output, exception=error)
