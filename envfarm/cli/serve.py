"""`envfarm serve`."""

import logging
import signal
import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from envfarm.cli.options import Assignments
from envfarm.cli.text import printable

if TYPE_CHECKING:
    from envfarm.config.serve import ServeConfig
    from envfarm.serving.lineup import Lineup


def serve(
    config: Annotated[Path | None, typer.Argument(metavar="[CONFIG.toml]")] = None,
    policy: Annotated[
        str | None, typer.Option(metavar="SPEC", help="hf:NAME_OR_DIR, vllm:URL or sglang:URL.")
    ] = None,
    port: Annotated[int | None, typer.Option(metavar="N", help="By default, any free one.")] = None,
    host: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", help="Off loopback, ENVFARM_API_KEY must be set."),
    ] = None,
    store: Annotated[
        str | None,
        typer.Option(metavar="PATH", help="A weight store or a run directory, to follow."),
    ] = None,
    assignments: Assignments = None,
) -> None:
    """Serve a model through an OpenAI-compatible API, and keep its weights up to date."""
    from envfarm.cli.interrupts import run_until_signal
    from envfarm.config.serve import ServeConfig
    from envfarm.farm.limits import raise_soft_limits
    from envfarm.formats.config_file import load_config, overrides_from
    from envfarm.serving import server

    flags = {
        "--policy": ("policy", policy),
        "--port": ("serve.port", port),
        "--host": ("serve.host", host),
        "--store": ("serve.store", store),
    }
    settings = load_config(ServeConfig, config, overrides_from(flags, assignments or []))
    log_lines()
    raise_soft_limits()  # Each client in the queue holds a descriptor.
    status = run_until_signal(server.serve(settings, _lineup(settings), _announce))
    # That is how a service manager asks for a normal end.
    raise typer.Exit(0 if status == 128 + signal.SIGTERM else status)


def _lineup(config: "ServeConfig") -> "Lineup":
    from envfarm.runs.newest_weights import whereabouts
    from envfarm.serving.lineup import OnePolicy

    if config.release:
        from envfarm.release.lineup import GatedLineup

        return GatedLineup(config)
    store = config.serve.store
    return OnePolicy(config, partial(whereabouts, store) if store else None)


def log_lines() -> None:
    logger = logging.getLogger("envfarm")
    logger.setLevel(logging.INFO)
    logger.addHandler(_Lines())


class _Lines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " * (record.levelno >= logging.WARNING)
        for line in (prefix + self.format(record)).splitlines():
            print(printable(line), file=sys.stderr)


def _announce(url: str) -> None:
    print(url, flush=True)
    print("Serving until Ctrl-C.", file=sys.stderr)
