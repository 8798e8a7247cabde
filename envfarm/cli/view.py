"""`envfarm view`."""

import gc
import sys
from pathlib import Path
from typing import Annotated

import typer

from envfarm.cli.text import printable
from envfarm.errors import InputError


def view(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run directory, live or not.")],
    compare: Annotated[
        Path | None, typer.Option(metavar="OTHER", help="A run to compare with, task by task.")
    ] = None,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a self-contained report, and exit.")
    ] = None,
    json: Annotated[
        bool, typer.Option("--json", help="Print the overview as JSON, and exit.")
    ] = False,
    host: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", help="Off loopback, ENVFARM_VIEW_PASSWORD must be set."),
    ] = None,
    port: Annotated[
        int | None, typer.Option(metavar="N", min=0, max=65535, help="By default, any free one.")
    ] = None,
) -> None:
    """Read a run in the browser: curves, episodes, transcripts and what is worth a look."""
    if (html or json) and (host, port) != (None, None):
        raise InputError("--host and --port are for serving, which --html and --json do not do")
    # Rows hold no cycles, and looking for some would take as long as reading them.
    gc.set_threshold(1_000_000)
    from envfarm.viewer.run import Run

    runs = [Run(path) for path in (run, compare) if path]
    if not (html or json):
        from envfarm.cli.interrupts import run_until_signal
        from envfarm.viewer.server import serve

        raise typer.Exit(run_until_signal(serve(runs, host or "127.0.0.1", port or 0, _announce)))

    from envfarm.viewer.document import to_json
    from envfarm.viewer.overview import as_json
    from envfarm.viewer.report import write_report

    runs = [each.catch_up() for each in runs]
    if html:
        for note in write_report(runs, html):
            print(printable(note), file=sys.stderr)
        print(f"Report: {printable(str(html))}", file=sys.stderr if json else sys.stdout)
    if json:
        print(to_json(as_json(runs[0], runs[1] if compare else None), indent=2))


def _announce(url: str) -> None:
    print(url, flush=True)
    print("Serving until Ctrl-C.", file=sys.stderr)
