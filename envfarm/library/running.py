"""`envfarm.run`."""

import os
import sys
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from envfarm.cli.output import Fields, as_printed
from envfarm.cli.run import carry_out
from envfarm.config import RunConfig
from envfarm.env.loop_thread import LoopThread
from envfarm.env.settings import Config, read_config
from envfarm.errors import InputError
from envfarm.library.given_tasks import GivenTasks
from envfarm.library.process_state import borrowing_the_process
from envfarm.runs.writer import default_path, holds_a_run


@dataclass(frozen=True)
class RunResult:
    path: Path
    status: str
    """`finished`, or `stopped` by an API budget."""
    summary: dict[str, Any] = field(repr=False)
    """What `envfarm run --json` prints."""


def run(
    config: Config, *, out: str | os.PathLike[str] | None = None, resume: bool = False
) -> RunResult:
    """Evaluates or trains as `envfarm run` does, and returns when that has ended.

    `config` is the path of a TOML file, or a mapping with the same keys, in which `tasks` may also
    be `Task` objects. `out` takes the place of its key of that name. Bad input raises `InputError`,
    and a run that fails raises `EnvfarmError`.
    """
    fields: Fields = {}
    with borrowing_the_process(), ExitStack() as stack:
        given = GivenTasks()
        config = given.take_from(config) if isinstance(config, Mapping) else config
        settings = read_config(RunConfig, config, None if out is None else os.fspath(out))
        path = _directory(settings, resume)
        settings = stack.enter_context(given.saved_in(path, settings))
        thread = stack.enter_context(closing(LoopThread()))
        carry_out(settings, resume, thread.call, fields, sys.stderr)
    return RunResult(path, fields["status"], as_printed(fields))


def _directory(settings: RunConfig, resume: bool) -> Path:
    if resume and not settings.out:
        raise InputError("resume: needs the run's directory; give `out`")
    path = Path(settings.out) if settings.out else default_path()
    if not resume and holds_a_run(path):
        raise InputError(f"{path}: already holds a run; pass resume=True, or give another `out`")
    return path
