"""`envfarm task validate`."""

import json
import sys
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Annotated

import typer

from envfarm.cli.options import TASKS_HELP, Assignments, BackendName
from envfarm.cli.text import printable

if TYPE_CHECKING:
    from envfarm.authoring.validation.batch import Options
    from envfarm.config import RunConfig

_JSON_FORMAT = 1


def validate(
    path: Annotated[str, typer.Argument(metavar="PATH", help=TASKS_HELP)],
    repeats: Annotated[
        int, typer.Option(metavar="N", min=1, max=1000, help="How often to play each attempt.")
    ] = 3,
    limit: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Validate only the first N tasks.")
    ] = None,
    visible: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="Add to each task's `visible`. May be repeated."),
    ] = None,
    backend: BackendName = None,
    out: Annotated[
        str | None, typer.Option(metavar="DIR", help="Keep the episodes, as a run directory.")
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print every verdict in full, as JSON.")
    ] = False,
    assignments: Assignments = None,
) -> None:
    """Check that the solution scores 1, doing nothing 0, repeats agree and no answer leaks."""
    from envfarm.authoring.config import audit_config
    from envfarm.authoring.validation.batch import Options
    from envfarm.formats.config_file import overrides_from

    flags = {"PATH": ("tasks", path), "--backend": ("farm.backend", backend), "--out": ("out", out)}
    config = audit_config(overrides_from(flags, assignments or []), "validation")
    raise typer.Exit(_validate(config, Options(repeats, limit, visible or []), as_json))


def _validate(config: "RunConfig", options: "Options", as_json: bool) -> int:
    from pathlib import Path

    from envfarm.authoring.validation.batch import Batch, plan_for
    from envfarm.authoring.validation.report import report
    from envfarm.cli.display import Display
    from envfarm.cli.interrupts import run_until_signal
    from envfarm.controller.progress import Progress
    from envfarm.runs.writer import RunWriter

    progress, aside = Progress(), sys.stderr if as_json else sys.stdout
    # A task's function or grader may print.
    with redirect_stdout(aside), Display(progress):
        with progress.stage("reading the tasks"):
            plan = plan_for(config, options)
        writer = RunWriter(Path(config.out), config) if config.out else None
        batch = Batch(plan, options, writer)
        interrupted = run_until_signal(batch.run(progress))
    verdicts = batch.verdicts
    status = interrupted or int(not all(verdict.passed for verdict in verdicts))
    if as_json:
        tasks = [verdict.as_json() for verdict in verdicts]
        print(json.dumps({"format": _JSON_FORMAT, "passed": not status, "tasks": tasks}, indent=2))
    elif verdicts:
        print(report(verdicts, printable))
    if interrupted:
        print(f"Interrupted after {len(verdicts)} of {batch.total} tasks.", file=aside)
    if writer:
        print(f"Episodes: {printable(str(writer.path))}", file=aside)
    return status
