"""`ferrule conformance`."""

from pathlib import Path
from typing import Annotated

import typer

from ferrule.cli.flags import backend_options
from ferrule.core.errors import FerruleError

_COLOURS = {"passed": "green", "failed": "bold red"}


def conformance(
    device: Annotated[str, typer.Option(metavar="NAME", help="The backend to check.")],
    model: Annotated[
        str | None,
        typer.Option("--model", metavar="MODEL", help="Also trace this checkpoint, op by op."),
    ] = None,
    report: Annotated[
        Path | None,
        typer.Option(metavar="FILE.json", dir_okay=False, help="Also write the report here."),
    ] = None,
    backend_option: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="An option that the backend defines."),
    ] = None,
    attention_backend: Annotated[
        str | None, typer.Option(metavar="NAME", help="The attention implementation to check.")
    ] = None,
    profile: Annotated[
        str, typer.Option(metavar="full|small", help="small tries few shapes, for simulators.")
    ] = "full",
    dtype: Annotated[
        str | None,
        typer.Option(metavar="TYPE", help="For checks that run in one type. Default: the finest."),
    ] = None,
    only: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATTERN", help="A tier, a check or a shell pattern; may be repeated."
        ),
    ] = None,
) -> None:
    """Check a backend against the contract. The exit status is 1 if a check fails."""
    from rich.console import Console
    from rich.text import Text

    from ferrule.conformance import Result, Suite, check_names

    if report is not None and not report.parent.is_dir():
        raise FerruleError(f"--report: there is no folder {str(report.parent)!r}")
    width = max(map(len, check_names(only, with_model=model is not None)))
    console = Console(soft_wrap=True)

    def show_name(name: str) -> None:
        # Before the check runs, so that a kernel which crashes the process leaves its name.
        console.print(Text(f"{name:<{width}}  "), end="")

    def show_outcome(result: Result) -> None:
        status = Text(f"{result.status:<14}", _COLOURS.get(result.status, "yellow"))
        console.print(Text.assemble(status, f"{result.seconds:6.1f} s  {result.detail}".rstrip()))

    with Suite(
        device,
        backend_options=backend_options(backend_option or ()),
        attention_backend=attention_backend,
        profile=profile,
        model=model,
        dtype=dtype,
    ) as suite:
        outcome = suite.run(only, on_start=show_name, on_result=show_outcome)
    console.print(Text(f"\n{outcome.summary()}"))
    if report is not None:
        try:
            report.write_text(outcome.to_json())
        except OSError as error:
            raise FerruleError(
                f"--report: cannot write {str(report)!r}: {error.strerror}"
            ) from None
    raise typer.Exit(0 if outcome.passed else 1)
