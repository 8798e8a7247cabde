"""`envfarm export`."""

import os
import signal
import sys
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from envfarm.cli.output import AsJson, reporting
from envfarm.cli.text import counted, printable
from envfarm.errors import InputError

if TYPE_CHECKING:
    from envfarm.exports.report import Report
    from envfarm.runs.selection import Selection


class Format(StrEnum):
    ATIF = "atif"
    CHAT = "chat"
    TOKENS = "tokens"
    CSV = "csv"
    PARQUET = "parquet"


def _filter(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text)


def export(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run directory.")],
    kind: Annotated[Format, typer.Option("--format", case_sensitive=False, help="What to write.")],
    out: Annotated[
        str,
        typer.Option(
            "--out", "-o", metavar="PATH", help="A file, - for stdout, or for atif a folder."
        ),
    ],
    task: Annotated[list[str] | None, _filter("NAME", "A task's name, or a glob.")] = None,
    step: Annotated[list[str] | None, _filter("RANGE", "Such as 3, 3..9, 3.. or '<3'.")] = None,
    phase: Annotated[list[str] | None, _filter("LIST", "eval, train or heldout.")] = None,
    status: Annotated[list[str] | None, _filter("LIST", "finished, truncated or error.")] = None,
    reward: Annotated[list[str] | None, _filter("RANGE", "Such as 1, 0..0.5 or '<1'.")] = None,
    flag: Annotated[list[str] | None, _filter("LIST", "disagreement or protected.")] = None,
    text: Annotated[
        list[str] | None, _filter("TEXT", "In its id, turns, grades, error or diff.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Write a run's episodes for another tool: trajectories, chats, tokens or a table."""
    from envfarm.exports.output import STDOUT

    with reporting(as_json) as fields:
        if not out:
            raise InputError("-o: should name a file or a folder")
        if as_json and out in STDOUT:
            raise InputError("--json: its report needs stdout; name a file with -o")
        if out in STDOUT and sys.stdout is None:
            raise InputError("-o: stdout is closed; name a file")
        selection = _selection(
            task=task, step=step, phase=phase, status=status, reward=reward, flag=flag, text=text
        )
        report = _export(run, kind, out, selection)
        fields |= {"path": os.path.abspath(out), **report.as_json()}
        name, aside = ("stdout", sys.stderr) if out in STDOUT else (out, sys.stdout)
        print(_render(report, name), file=aside)


def _export(run: Path, kind: Format, out: str, selection: "Selection") -> "Report":
    from envfarm.cli.display import Display
    from envfarm.controller.progress import Progress
    from envfarm.exports.export import export

    _end_in_order()
    try:
        with Display(progress := Progress()), progress.stage("exporting") as stage:
            return export(run, kind, out, selection, stage)
    except BrokenPipeError:  # A reader such as `head` has had enough.
        raise typer.Exit(128 + signal.SIGPIPE) from None


def _selection(**typed: list[str] | None) -> "Selection":
    """A filter that is repeated or empty is never dropped in silence."""
    from envfarm.runs.selection import Selection

    for name, values in typed.items():
        if len(values or ()) > 1 and name not in ("phase", "status", "flag"):
            raise InputError(f"--{name}: can be given only once")
        if "" in (values or ()):
            raise InputError(f"--{name}: is empty; give it a value or leave it out")
    try:
        return Selection.parse(**{name: ",".join(values or ()) for name, values in typed.items()})
    except InputError as error:
        raise InputError(f"--{error}") from None


def _end_in_order() -> None:
    """As after Ctrl-C, what is half written is removed."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, _: sys.exit(128 + number))


def _render(report: "Report", out: str) -> str:
    lines = [f"Wrote {counted(report.episodes, 'episode')} to {out}"]
    lines += [f"  filtered out: {report.filtered_out}"] * bool(report.filtered_out)
    lines += [f"  left out: {cause}" for cause in report.omissions()]
    lines += [f"  among those written: {warning}" for warning in report.warnings()]
    return "\n".join(map(printable, lines))
