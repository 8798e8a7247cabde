"""Finds an episode in a run and its task, and says what the user may have meant if it cannot."""

import difflib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from shlex import quote

from envfarm.config import RunConfig
from envfarm.controller.resuming import task_digest
from envfarm.errors import InputError
from envfarm.formats.shelves import Placed
from envfarm.formats.task_folder import SETTINGS
from envfarm.formats.tasks import open_tasks
from envfarm.runs import rows
from envfarm.runs.episode_files import files_of
from envfarm.runs.reader import Facts
from envfarm.runs.rows import EpisodeRow, Phase, read_episodes

_MOST_READ_CHARS = 300
# Within a path, a URL or quotes, and with or without its zeros.
_ID = re.compile(r"[a-z]*(?:[-_ ]?[0-9]+)(?:[-_ ][0-9]+){1,2}(?![0-9])")


def refuse_a_run_alone(source: Path) -> None:
    """For a run, or an episode's file in one, that was given where tasks are expected."""
    if os.path.exists(source / rows.RUN):
        run, episode = source, next((row.id for row in read_episodes(source)), "EPISODE")
    elif source.parent.name in (rows.TRANSCRIPTS, rows.SUBMISSIONS) and os.path.isfile(source):
        run, episode = source.parent.parent, source.stem
    else:
        return
    command = f"envfarm shell {quote(str(run))} {quote(episode)}"
    raise InputError(f"{source}: name a run and one of its episodes, as in: {command}")


def require_a_run(run: Path, episode: str) -> None:
    if os.path.exists(run / rows.RUN):
        return
    refuse_a_run_alone(run)
    if os.path.exists(Path(episode, rows.RUN)):
        raise InputError(f"{run}: not a run directory; the run comes first, and then the episode")
    siblings = [path.parent.name for path in _runs_in(run.parent)]
    if nearest := difflib.get_close_matches(run.name, siblings, n=1):
        hint = f"; did you mean '{run.parent / nearest[0]}'?"
    elif inner := _runs_in(run):
        hint = f"; did you mean '{max(inner).parent}'?"
    else:
        hint = "" if _numbers(episode) else "; a command goes after --"
    cause = (
        f"not a run directory, as it has no {rows.RUN}" if os.path.exists(run) else "no such run"
    )
    raise InputError(f"{run}: {cause}{hint}")


def _runs_in(folder: Path) -> list[Path]:
    try:
        return list(folder.glob(f"*/{rows.RUN}"))
    except OSError:
        return []


def find_row(run: Path, facts: Facts, episode: str) -> EpisodeRow:
    """That of an episode whose transcript is still there."""
    ids, meant = [], []
    numbers = _numbers(episode)
    for row in read_episodes(run):
        if row.id == episode:
            if facts.pruned and not os.path.exists(files_of(run, row.id)[0]):
                raise InputError(f"{run}: keep.transcripts did not keep the transcript of {row.id}")
            return row
        ids.append(row.id)
        if episode in (row.task, row.group) or (numbers and _numbers(row.id) == numbers):
            meant.append(row.id)
    if meant:
        nearest = difflib.get_close_matches(episode[-_MOST_READ_CHARS:].lower(), meant[:3], 1, 0)
        hint = f"did you mean '{nearest[0] if numbers else meant[0]}'?"
    elif ids:
        span = f"only {ids[0]}" if len(ids) == 1 else f"{len(ids)}, from {min(ids)} to {max(ids)}"
        hint = f"{rows.EPISODES} has {span}"
    else:
        hint = "it has recorded none"
    if facts.status == "running" and not meant:
        hint += ", and a live run records an episode when its group is graded"
    raise InputError(f"{run}: no episode is called '{episode[:_MOST_READ_CHARS]}'; {hint}")


def _numbers(text: str) -> tuple[int, ...]:
    """Those of the last thing in it that looks like an episode's id."""
    found = _ID.findall(text[-_MOST_READ_CHARS:].lower())
    return tuple(map(int, re.findall("[0-9]+", found[-1]))) if found else ()


def is_an_authors(facts: Facts, row: EpisodeRow) -> bool:
    """The oracle's or a hack's, by the record alone, so no flag gives a model's calls their rights.

    An audit or a validation says `noop`, and starts its ids with a number where a run has a phase.
    """
    policy = facts.config.get("policy")
    return policy in ("oracle", "oracle:") or (policy == "noop" and row.id[:1].isdigit())


def find_task(config: RunConfig, row: EpisodeRow) -> Placed:
    """The sets of a mix may each have a task of that name, of which its tags chose one."""
    sources = list(dict.fromkeys(part.tasks for part in config.parts))
    if row.phase is Phase.HELDOUT and config.heldout and config.heldout.tasks:
        sources = [config.heldout.tasks]
    namesakes, faults = [], []
    for source in sources:
        try:
            for placed in _called(row.task, source):
                if row.task_digest in (None, task_digest(placed[1])):
                    return placed
                namesakes.append(placed)
        except InputError as error:
            faults.append(str(error))
    if namesakes:
        return namesakes[0]
    cause = faults[0] if faults else f"{', '.join(sources[:5])}: no task has that name"
    raise InputError(f"cannot find task '{row.task}': {cause}; if it has moved, pass --tasks PATH")


def _called(name: str, source: str) -> Iterator[Placed]:
    # Its own folder spares reading the others, which may be many, or broken.
    if os.path.exists(Path(source, name, SETTINGS)):
        source = os.path.join(source, name)
    return (placed for placed in open_tasks(source) if placed[1].name == name)
