"""`envfarm task validate`."""

from typing import TYPE_CHECKING, Annotated

import typer

from envfarm.cli.options import TASKS_HELP, Assignments, BackendName
from envfarm.cli.output import AsJson, Fields, reporting
from envfarm.cli.text import printable

if TYPE_CHECKING:
    from envfarm.authoring.validation.batch import Options
    from envfarm.config import RunConfig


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
    as_json: AsJson = False,
    assignments: Assignments = None,
) -> None:
    """Check that the solution scores 1, doing nothing 0, repeats agree and no answer leaks."""
    from envfarm.authoring.config import audit_config
    from envfarm.authoring.validation.batch import Options
    from envfarm.formats.config_file import overrides_from

    flags = {"PATH": ("tasks", path), "--backend": ("farm.backend", backend), "--out": ("out", out)}
    with reporting(as_json) as fields:
        config = audit_config(overrides_from(flags, assignments or []), "validation")
        raise typer.Exit(_validate(config, Options(repeats, limit, visible or []), fields))


def _validate(config: "RunConfig", options: "Options", fields: Fields) -> int:
    from pathlib import Path

    from envfarm.authoring.validation.batch import Batch, plan_for
    from envfarm.authoring.validation.report import report
    from envfarm.cli.display import Display
    from envfarm.cli.interrupts import run_until_signal
    from envfarm.controller.progress import Progress
    from envfarm.runs.writer import RunWriter

    progress = Progress()
    with Display(progress):
        with progress.stage("reading the tasks"):
            plan = plan_for(config, options)
        writer = RunWriter(Path(config.out), config) if config.out else None
        batch = Batch(plan, options, writer)
        interrupted = run_until_signal(batch.run(progress))
    verdicts = batch.verdicts
    status = interrupted or int(not all(verdict.passed for verdict in verdicts))
    tasks = [verdict.as_json() for verdict in verdicts]
    fields |= {"passed": not status, "tasks": tasks, "run": str(writer.path) if writer else None}
    if verdicts:
        print(report(verdicts, printable))
    if interrupted:
        print(f"Interrupted after {len(verdicts)} of {batch.total} tasks.")
    if writer:
        print(f"Episodes: {printable(str(writer.path))}")
    return status
