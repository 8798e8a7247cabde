"""`envfarm regrade`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from envfarm.cli.options import Assignments, BackendName
from envfarm.cli.output import AsJson, Fields, reporting
from envfarm.cli.text import printable

if TYPE_CHECKING:
    from envfarm.config import RunConfig


def regrade(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run directory.")],
    tasks: Annotated[
        str | None, typer.Option(metavar="PATH", help="Take the tasks from here, by name.")
    ] = None,
    labels: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="JSONL of episode, criterion and met, to compare with."),
    ] = None,
    backend: BackendName = None,
    as_json: AsJson = False,
    assignments: Assignments = None,
) -> None:
    """Grade a run's submissions again with its tasks' current graders, and show what moved."""
    from envfarm.config import RunConfig
    from envfarm.formats.config_file import Override, load_config, overrides_from
    from envfarm.runs.reader import read_facts
    from envfarm.runs.rows import RUN

    with reporting(as_json) as fields:
        stored = read_facts(run).config | ({"heldout": None} if tasks else {})
        overrides = [Override(str(run / RUN), key, value) for key, value in stored.items()]
        flags = {"--tasks": ("tasks", tasks), "--backend": ("farm.backend", backend)}
        config = load_config(RunConfig, None, overrides + overrides_from(flags, assignments or []))
        raise typer.Exit(_regrade(run, config, labels, fields))


def _regrade(run: Path, config: "RunConfig", labels: Path | None, fields: Fields) -> int:
    from envfarm.cli.display import Display
    from envfarm.cli.interrupts import run_until_signal
    from envfarm.cli.regrade_report import as_fields, render
    from envfarm.controller.progress import Progress
    from envfarm.controller.regrade import Regrade
    from envfarm.runs.regrades import RegradeWriter

    progress, writer = Progress(), None
    try:
        with Display(progress):
            with progress.stage("reading the run and its tasks"):
                job = Regrade(run, config, labels)
            writer = RegradeWriter(run, config)
            return run_until_signal(job.execute(writer, progress))
    finally:
        if writer and writer.episodes:
            fields |= {"scores": str(writer.path.absolute())} | as_fields(job.moves, job.labels)
            print(f"\n{render(job.moves, job.labels)}")
            print(f"\nNew scores: {printable(str(writer.path))}")
