"""`envfarm shell RUN EPISODE`: readies a replay, and tells the user how far to trust it."""

import logging
import sys
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from pathlib import Path

import typer

from envfarm.cli.display import Display
from envfarm.cli.text import counted
from envfarm.config import RunConfig
from envfarm.controller.progress import Progress
from envfarm.controller.replay import Replay
from envfarm.controller.replay_calls import Difference
from envfarm.controller.replay_record import require_a_run
from envfarm.controller.replay_workspace import Drift
from envfarm.farm.vm import VM
from envfarm.formats.config_file import Override, load_config, overrides_from
from envfarm.runs.reader import read_facts
from envfarm.runs.rows import RUN

_log = logging.getLogger(__name__)

_MOST_LISTED = 5


def prepare(
    source: str,
    episode: str,
    turn: int | None,
    tasks: str | None,
    backend: str | None,
    assignments: Sequence[str],
) -> Callable[[Progress], AbstractAsyncContextManager[VM]]:
    """Checks all input. What it returns rebuilds the VM."""
    run, progress = Path(source), Progress()
    require_a_run(run, episode)
    stored = read_facts(run).config | ({"heldout": None} if tasks else {})
    overrides = [Override(str(run / RUN), key, value) for key, value in stored.items()]
    flags = {"--tasks": ("tasks", tasks), "--backend": ("farm.backend", backend)}
    config = load_config(RunConfig, None, overrides + overrides_from(flags, assignments))
    with Display(progress), progress.stage("finding the episode and its task"):
        replay = Replay(run, config, episode, turn)
        for caveat in replay.caveats():
            _log.warning("%s", caveat)
        if hosts := replay.task.network.rollout if replay.steps else []:
            _log.warning(
                "the task's network reaches %s: what the episode did there is done again",
                _listed(["any host" if host == "*" else host for host in hosts]),
            )
    if hosts and not _may_go_on():
        raise typer.Exit(1)
    return partial(_rebuilt, replay)


def _may_go_on() -> bool:
    """Where nobody can answer, stdin belongs to the command."""
    if not all(file and file.isatty() for file in (sys.stdin, sys.stderr)):
        return True
    print("Go on? [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


@asynccontextmanager
async def _rebuilt(replay: Replay, progress: Progress) -> AsyncIterator[VM]:
    async with replay.rebuilt(progress) as vm:
        if replay.steps:
            _report_outputs(len(replay.steps), replay.differences)
        if replay.drift and (replay.drift.left or not replay.episode.agent):
            _report_workspace(replay.drift)
        _log.info("%s", _whereabouts(replay))
        yield vm


def _report_outputs(calls: int, differences: Sequence[Difference]) -> None:
    replayed = f"replayed {counted(calls, 'call')}"
    if not (real := [each for each in differences if not each.is_in_times_only]):
        but = f", but for the times in {len(differences)}" * bool(differences)
        _log.info("%s: each output is as recorded%s", replayed, but)
        return
    first = real[0]
    later = [str(turn) for turn in dict.fromkeys(each.turn for each in real) if turn != first.turn]
    also = f"; later in turn{'s' * (len(later) > 1)} {_listed(later)}" * bool(later)
    where = f"turn {first.turn} ({first.tool}, line {first.line} of its output)"
    _log.warning("%s: %d diverged from the record, first in %s%s", replayed, len(real), where, also)
    for side, line in (("recorded", first.recorded), ("replayed", first.replayed)):
        _log.warning("  %s: %s", side, "(no such line)" if line is None else line)


def _report_workspace(drift: Drift) -> None:
    if drift.put_right:
        paths = _listed(drift.put_right)
        _log.warning("these differed from the submission, and are now as submitted: %s", paths)
        if drift.left:
            _log.warning("these are too large to put back: %s", _listed(drift.left))
    elif drift.left:
        paths = _listed(drift.left)
        _log.warning("these differ from the submission, and may be in use, so they stay: %s", paths)
    else:
        _log.info("the workspace is as submitted")


def _whereabouts(replay: Replay) -> str:
    episode, turns = replay.episode, counted(len(replay.episode.turns), "turn")
    if replay.is_whole:
        when = f"at the end, after its {turns} (--turn N stops before turn N, counting from 0)"
    else:
        when = f"before turn {replay.turn} (counting from 0), so after {replay.turn} of its {turns}"
    return f"{episode.id} of {episode.task}: the VM {when}"


def _listed(names: Sequence[str]) -> str:
    more = len(names) - _MOST_LISTED
    return ", ".join(name[:150] for name in names[:_MOST_LISTED]) + f" and {more} more" * (more > 0)
