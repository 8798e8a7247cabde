"""`envfarm view`."""

import gc
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from envfarm.cli.output import AsJson, reporting
from envfarm.cli.text import printable
from envfarm.errors import InputError

if TYPE_CHECKING:
    from envfarm.viewer.run import Run


def view(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run directory, live or not.")],
    compare: Annotated[
        Path | None, typer.Option(metavar="OTHER", help="A run to compare with, task by task.")
    ] = None,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a self-contained report, and exit.")
    ] = None,
    as_json: AsJson = False,
    host: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", help="Off loopback, ENVFARM_VIEW_PASSWORD must be set."),
    ] = None,
    port: Annotated[
        int | None, typer.Option(metavar="N", min=0, max=65535, help="By default, any free one.")
    ] = None,
) -> None:
    """Read a run in the browser: curves, episodes, transcripts and what is worth a look."""
    # Rows hold no cycles, and looking for some would take as long as reading them.
    gc.set_threshold(1_000_000)
    with reporting(as_json) as fields:
        if (html or as_json) and (host, port) != (None, None):
            raise InputError("--host and --port are for serving, which --html and --json do not do")
        from envfarm.viewer import overview
        from envfarm.viewer.run import Run

        runs = [Run(path) for path in (run, compare) if path]
        if not (html or as_json):
            raise typer.Exit(_serve(runs, host or "127.0.0.1", port or 0))
        runs = [each.catch_up() for each in runs]
        if html:
            _write(runs, html)
        if as_json:
            fields |= overview.as_json(*runs)


def _serve(runs: list["Run"], host: str, port: int) -> int:
    from envfarm.cli.interrupts import run_until_signal
    from envfarm.viewer.server import serve

    return run_until_signal(serve(runs, host, port, _announce))


def _write(runs: list["Run"], path: Path) -> None:
    from envfarm.viewer.report import write_report

    for note in write_report(runs, path):
        print(printable(note), file=sys.stderr)
    print(f"Report: {printable(str(path))}")


def _announce(url: str) -> None:
    print(url, flush=True)
    print("Serving until Ctrl-C.", file=sys.stderr)
