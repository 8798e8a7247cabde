"""`envfarm run`."""

import os
import shlex
import sys
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TextIO, TypeVar

import typer

from envfarm.cli.options import TASKS_HELP, Assignments, BackendName
from envfarm.cli.output import AsJson, Fields, reporting
from envfarm.cli.text import printable
from envfarm.cli.torchrun import leave_to_the_first_process
from envfarm.errors import InputError

if TYPE_CHECKING:
    from envfarm.config import RunConfig
    from envfarm.controller.site import SiteKind
    from envfarm.formats.config_file import Override

_POLICY_HELP = "oracle, noop, script:FILE, openai:MODEL, hf:NAME_OR_DIR, vllm:URL or sglang:URL."

T = TypeVar("T")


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
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on with the run in --out, if there is one.")
    ] = False,
    as_json: AsJson = False,
    assignments: Assignments = None,
) -> None:
    """Evaluate or train a policy. With no config and no --tasks, run the training demo."""
    leave_to_the_first_process()
    from envfarm.cli.interrupts import run_until_signal
    from envfarm.formats.config_file import overrides_from
    from envfarm.policy.loading import refuse_untrainable

    flags = {
        "--tasks": ("tasks", tasks),
        "--policy": ("policy", policy),
        "--group-size": ("group_size", group_size),
        "--steps": ("train.steps", steps),
        "--backend": ("farm.backend", backend),
        "--out": ("out", out),
    }
    with reporting(as_json) as fields:
        if policy and steps:
            # Before the config is checked, which would first ask for a larger group.
            refuse_untrainable(policy)
        settings = _settings(config, overrides_from(flags, assignments or []), resume)
        raise typer.Exit(carry_out(settings, resume, run_until_signal, fields, sys.stdout))


def _settings(config: Path | None, overrides: list["Override"], resume: bool) -> "RunConfig":
    from envfarm.config import RunConfig
    from envfarm.formats.config_file import load_config
    from envfarm.paths import bundled

    if config is None and all(override.key not in ("tasks", "mix") for override in overrides):
        if resume and (stored := _stored_config(overrides)):
            overrides = stored + overrides
        else:
            config = bundled("tasks") / "demo.toml"
    settings = load_config(RunConfig, config, overrides)
    if resume and not settings.out:
        raise InputError("--resume: needs the run's directory; pass --out DIR")
    return settings


def _stored_config(overrides: list["Override"]) -> list["Override"]:
    """Empty if there is no run yet, and the other flags say what to start."""
    from envfarm.formats.config_file import Override
    from envfarm.runs.reader import read_facts
    from envfarm.runs.rows import RUN
    from envfarm.runs.writer import holds_a_run

    out = {override.key: override.value for override in overrides}.get("out")
    if not out or not isinstance(out, str):
        return []
    if holds_a_run(path := Path(os.path.expanduser(out))):
        stored = read_facts(path).config.items()
        return [Override(str(path / RUN), key, value) for key, value in stored if value is not None]
    if all(override.key == "out" for override in overrides):
        raise InputError(f"{path}: holds no run to resume; to start one, give a config or --tasks")
    return []


def _site_for(config: "RunConfig") -> "SiteKind":
    from envfarm.cluster import require_ray
    from envfarm.controller.site import OneHost

    if not config.cluster:
        return OneHost
    require_ray()
    from envfarm.cluster.site import ClusterSite

    return ClusterSite


def carry_out(
    config: "RunConfig",
    resume: bool,
    drive: Callable[[Coroutine[Any, Any, None]], T],
    fields: Fields,
    report: TextIO,
) -> T:
    """`drive` runs a coroutine. However it ends, the summary goes in `fields` and to `report`."""
    from envfarm.cli.display import Display
    from envfarm.cli.report import render
    from envfarm.controller.plan import begin_plan
    from envfarm.controller.progress import Progress
    from envfarm.controller.run import execute
    from envfarm.runs.resume import ResumedWriter
    from envfarm.runs.summary import summarise
    from envfarm.runs.writer import RunWriter, default_path, holds_a_run
    from envfarm.tracking.trackers import send_finished_run

    path = Path(config.out) if config.out else default_path()
    progress = Progress()
    writer: RunWriter | None = None
    try:
        with Display(progress) as display:
            if holds_a_run(path):
                if not resume:
                    raise InputError(
                        f"{path}: already holds a run; pass --resume, or choose another --out"
                    )
                with progress.stage("reading the run"):
                    writer = ResumedWriter(path, config)
                if writer.outcome:
                    return drive(send_finished_run(config.tracking, path))
            with progress.stage("reading the tasks"):
                site = _site_for(config)
                plan, intake = begin_plan(config)
            writer = writer or RunWriter(path, config)
            return drive(execute(plan, intake, writer, progress, site))
    finally:
        if writer:
            writer.let_go()
        if writer and writer.outcome:
            summary = summarise(path)
            fields |= {"run": str(path), "status": writer.outcome} | summary.as_json()
            parts = []
            if summary.statuses or writer.outcome == "stopped":
                parts = [
                    render(summary, summary.wall_seconds or display.seconds),
                    f"To read the episodes: envfarm view {printable(shlex.quote(str(path)))}",
                ]
            for part in (*parts, f"Run {writer.outcome}: {printable(str(path))}"):
                print(f"\n{part}", file=report)
