"""`envfarm task synth`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from envfarm.cli.options import Assignments, BackendName
from envfarm.cli.output import AsJson, Fields, reporting
from envfarm.cli.text import columns, counted, printable
from envfarm.errors import InputError

if TYPE_CHECKING:
    from envfarm.authoring.synthesis.candidates import Method
    from envfarm.authoring.synthesis.journal import Outcome
    from envfarm.authoring.synthesis.settings import Settings
    from envfarm.config import RunConfig

_CONFIG_KEYS = ("seed", "concurrency", "farm", "errors", "models")


def synth(
    repository: Annotated[
        Path, typer.Argument(metavar="REPO", help="A git checkout or an unpacked sdist.")
    ],
    out: Annotated[
        Path, typer.Option("--out", "-o", metavar="DIR", help="Give the same one again to go on.")
    ],
    count: Annotated[
        int, typer.Option(metavar="N", min=1, max=1_000_000, help="Stop when DIR has N tasks.")
    ] = 20,
    methods: Annotated[
        str, typer.Option(metavar="NAME,...", help="How to break the code.")
    ] = "plant,delete,revert",
    seed: Annotated[int | None, typer.Option(metavar="N", help="Orders the candidates.")] = None,
    pip: Annotated[
        list[str] | None,
        typer.Option(metavar="PACKAGE", help="Add a package to the image. May be repeated."),
    ] = None,
    image: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Use this image, and not the repository's requirements."),
    ] = None,
    max_tests: Annotated[
        int,
        typer.Option(metavar="N", min=1, help="Tests for each task, unless its lines need more."),
    ] = 100,
    repeats: Annotated[
        int, typer.Option(metavar="N", min=1, max=100, help="How often to validate each task.")
    ] = 1,
    backend: BackendName = None,
    as_json: AsJson = False,
    assignments: Assignments = None,
) -> None:
    """Make validated tasks from a Python repository that has a pytest suite."""
    from envfarm.authoring.synthesis.settings import Settings, parse_methods

    with reporting(as_json) as fields:
        chosen = parse_methods(methods)
        settings = Settings(
            repository, out, count, chosen, image, tuple(pip or ()), max_tests, repeats
        )
        flags = {"--seed": ("seed", seed), "--backend": ("farm.backend", backend)}
        raise typer.Exit(_synthesize(settings, _config(flags, assignments or []), fields))


def _config(flags: Mapping[str, tuple[str, object]], assignments: list[str]) -> "RunConfig":
    from envfarm.authoring.synthesis.settings import WRITER
    from envfarm.config import RunConfig
    from envfarm.formats.config_file import Override, load_config, overrides_from

    overrides = overrides_from(flags, assignments)
    for override in overrides:
        if override.key.partition(".")[0] not in _CONFIG_KEYS:
            keys = ", ".join(_CONFIG_KEYS)
            raise InputError(f"--set: {override.key}: does not apply to synthesis; it takes {keys}")
    fixed = [Override("synth", "tasks", "-"), Override("synth", "policy", "noop")]
    config = load_config(RunConfig, None, [*fixed, *overrides])
    if others := sorted(config.models.keys() - {WRITER}):
        raise InputError(f"--set: models.{others[0]}: synthesis asks only models.{WRITER}")
    return config


def _synthesize(settings: "Settings", config: "RunConfig", fields: Fields) -> int:
    from envfarm.authoring.synthesis import report
    from envfarm.authoring.synthesis.assembly import image_of
    from envfarm.authoring.synthesis.journal import open_journal
    from envfarm.authoring.synthesis.project import Project
    from envfarm.authoring.synthesis.synthesizer import Synthesizer
    from envfarm.cli.display import Display
    from envfarm.cli.interrupts import run_until_signal
    from envfarm.controller.progress import Progress
    from envfarm.farm.farm import Farm
    from envfarm.policy.models import Models

    farm, models, progress = Farm(**dict(config.farm)), Models(config.models), Progress()
    project = Project.read(settings.repository)
    image = image_of(project, settings)

    async def work() -> None:
        async with models, farm:
            progress.census = farm.census
            await Synthesizer(project, image, settings, journal, config, farm, models).run(progress)

    with open_journal(settings.out) as journal, Display(progress):
        journal.check(project.digest, image)
        interrupted = run_until_signal(work()) if len(journal.tasks()) < settings.count else 0
    print(columns(report.yield_table(journal.outcomes, settings.methods)), end="\n\n")
    notes, tasks = list(report.notes(project, settings, journal)), journal.tasks()
    methods = _yields(journal.outcomes, settings.methods)
    fields |= {"out": str(settings.out.absolute()), "tasks": tasks}
    fields |= {"methods": methods, "notes": notes}
    for note in notes:
        print(printable(note))
    made = len(tasks)
    print(f"{counted(made, 'task')} in {printable(str(settings.out))}")
    if interrupted:
        print("Interrupted. The same command goes on from here.")
    elif made < settings.count:
        print("There are no more candidates.")
    return interrupted or int(not made)


def _yields(outcomes: Sequence["Outcome"], asked: Sequence["Method"]) -> Fields:
    yields: Fields = {}
    for method in dict.fromkeys([*asked, *(outcome.method for outcome in outcomes)]):
        ends = [outcome.rejection for outcome in outcomes if outcome.method is method]
        rejected = Counter(filter(None, ends))
        yields[method] = {"tried": len(ends), "kept": ends.count(None), "rejected": rejected}
    return yields
