"""`envfarm learn`."""

import signal
from pathlib import Path
from typing import Annotated

import typer

from envfarm.cli.options import Assignments


def learn(
    config: Annotated[Path, typer.Argument(metavar="CONFIG.toml", help="The server's config.")],
    once: Annotated[
        bool, typer.Option("--once", help="Make one update if that is possible now, and exit.")
    ] = False,
    assignments: Assignments = None,
) -> None:
    """Train on the feedback that a server records, and hand each update to its gate."""
    from envfarm.cli.interrupts import run_until_signal
    from envfarm.cli.serve import log_lines
    from envfarm.formats.config_file import load_config, overrides_from
    from envfarm.realtime import learner

    settings = load_config(learner.LearnConfig, config, overrides_from({}, assignments or []))
    log_lines()
    status = run_until_signal(learner.learn(settings, once))
    raise typer.Exit(0 if status == 128 + signal.SIGTERM else status)
