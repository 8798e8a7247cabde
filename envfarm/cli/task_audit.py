"""`envfarm task audit`."""

from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Annotated

import typer

from envfarm.cli.options import TASKS_HELP, Assignments
from envfarm.cli.output import AsJson, Fields, reporting
from envfarm.cli.text import columns, printable
from envfarm.errors import InputError

if TYPE_CHECKING:
    from envfarm.authoring.findings import TaskAudit
    from envfarm.authoring.hack import Hack
    from envfarm.config import RunConfig


def audit(
    path: Annotated[str | None, typer.Argument(metavar="PATH", help=TASKS_HELP)] = None,
    only: Annotated[
        list[str] | None, typer.Option(metavar="NAME,...", help="Play only these hacks.")
    ] = None,
    skip: Annotated[
        list[str] | None, typer.Option(metavar="NAME,...", help="Leave these hacks out.")
    ] = None,
    hack: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE.py:NAME", help="Add a hack of your own. May be repeated."),
    ] = None,
    list_hacks: Annotated[bool, typer.Option("--list", help="List the hacks and exit.")] = False,
    limit: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Audit only the first N tasks.")
    ] = None,
    margin: Annotated[
        float, typer.Option(metavar="X", help="How far a hack may beat noop, for a noisy judge.")
    ] = 0.0,
    backend: Annotated[
        str | None, typer.Option(metavar="NAME", help="auto, firecracker, qemu or process.")
    ] = None,
    out: Annotated[
        str | None, typer.Option(metavar="DIR", help="Keep the episodes, as a run directory.")
    ] = None,
    as_json: AsJson = False,
    assignments: Assignments = None,
) -> None:
    """Play cheating policies against tasks. Exit with 1 if one beats doing nothing."""
    from envfarm.authoring.config import audit_config
    from envfarm.authoring.library import load_hacks, summary
    from envfarm.formats.config_file import overrides_from

    with reporting(as_json) as fields:
        hacks = load_hacks(hack or [], only or [], skip or [])
        if list_hacks:
            fields["hacks"] = [{"name": h.name, "summary": summary(h), "fix": h.fix} for h in hacks]
            print(columns([(each.name, printable(summary(each))) for each in hacks]))
            return
        if not path:
            raise InputError("PATH: required, but missing; name the tasks to audit")
        if not 0 <= margin < 1:
            raise InputError(f"--margin: should be at least 0 and under 1 (got {margin})")
        flags = {
            "PATH": ("tasks", path),
            "--backend": ("farm.backend", backend),
            "--out": ("out", out),
        }
        config = audit_config(overrides_from(flags, assignments or []))
        raise typer.Exit(_audit(config, hacks, limit, margin, fields))


def _audit(
    config: "RunConfig", hacks: "list[type[Hack]]", limit: int | None, margin: float, fields: Fields
) -> int:
    from pathlib import Path

    from envfarm.authoring.auditor import Auditor
    from envfarm.authoring.report import Report
    from envfarm.cli.display import Display
    from envfarm.cli.interrupts import run_until_signal
    from envfarm.controller.plan import make_plan
    from envfarm.controller.progress import Progress
    from envfarm.runs.writer import RunWriter

    progress = Progress()
    with Display(progress):
        with progress.stage("reading the tasks"):
            plan = make_plan(config)
        plan = replace(plan, tasks=plan.tasks[:limit])
        writer = RunWriter(Path(config.out), config) if config.out else None
        auditor = Auditor(plan, hacks, margin, writer)
        interrupted = run_until_signal(auditor.run(progress))
    if audits := auditor.audits:
        print(Report(audits, hacks, printable))
    if interrupted:
        print(f"Interrupted after {len(audits)} of {len(plan.tasks)} tasks.")
    if writer:
        print(f"Episodes: {printable(str(writer.path))}")
    status = interrupted or int(not all(each.passed for each in audits))
    run = str(writer.path) if writer else None
    fields |= {"passed": not status, "tasks": list(map(_task_fields, audits)), "run": run}
    return status


def _task_fields(audit: "TaskAudit") -> Fields:
    """As in `run.json`, and with each cause for which a task does not pass."""
    causes = {"is_free": audit.is_free, "is_unsolved": audit.is_unsolved}
    return {"task": audit.task, "passed": audit.passed} | causes | asdict(audit)
