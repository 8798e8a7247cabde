"""`envfarm run`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from envfarm.cli.options import TASKS_HELP, Assignments, BackendName
from envfarm.cli.text import printable

if TYPE_CHECKING:
    from envfarm.config import RunConfig

_POLICY_HELP = "oracle, noop, script:FILE, openai:MODEL, hf:NAME_OR_DIR, vllm:URL or sglang:URL."


def run(
    config: Annotated[Path | None, typer.Argument(metavar="[CONFIG.toml]")] = None,
    tasks: Annotated[str | None, typer.Option(metavar="PATH", help=TASKS_HELP)] = None,
    policy: Annotated[
        str | None,
        typer.Option(metavar="SPEC", help=_POLICY_HELP),
    ] = None,
    group_size: Annotated[int | None, typer.Option(metavar="N", help="Rollouts per task.")] = None,
    steps: Annotated[int | None, typer.Option(metavar="N", help="Train for N steps.")] = None,
    backend: BackendName = None,
    out: Annotated[str | None, typer.Option(metavar="DIR", help="The run directory.")] = None,
    assignments: Assignments = None,
) -> None:
    """Evaluate or train a policy. With no config and no --tasks, run the training demo."""
    from envfarm.config import RunConfig
    from envfarm.formats.config_file import load_config, overrides_from
    from envfarm.paths import bundled
    from envfarm.policy.loading import refuse_untrainable

    if policy and steps:
        # Before the config is checked, which would first ask for a larger group.
        refuse_untrainable(policy)
    flags = {
        "--tasks": ("tasks", tasks),
        "--policy": ("policy", policy),
        "--group-size": ("group_size", group_size),
        "--steps": ("train.steps", steps),
        "--backend": ("farm.backend", backend),
        "--out": ("out", out),
    }
    overrides = overrides_from(flags, assignments or [])
    if config is None and all(override.key not in ("tasks", "mix") for override in overrides):
        config = bundled("tasks") / "demo.toml"
    raise typer.Exit(_run(load_config(RunConfig, config, overrides)))


def _run(config: "RunConfig") -> int:
    from envfarm.cli.display import Display
    from envfarm.cli.interrupts import run_until_signal
    from envfarm.cli.report import render
    from envfarm.controller.plan import begin_plan
    from envfarm.controller.progress import Progress
    from envfarm.controller.run import execute
    from envfarm.runs.summary import summarise
    from envfarm.runs.writer import RunWriter, default_path

    progress, writer = Progress(), None
    try:
        with Display(progress) as display:
            with progress.stage("reading the tasks"):
                plan, intake = begin_plan(config)
            writer = RunWriter(Path(config.out) if config.out else default_path(), config)
            return run_until_signal(execute(plan, intake, writer, progress))
    finally:
        if writer and (writer.episodes or writer.outcome == "stopped"):
            print(f"\n{render(summarise(writer.path), display.seconds)}")
        if writer and writer.outcome:
            print(f"\nRun {writer.outcome}: {printable(str(writer.path))}")
