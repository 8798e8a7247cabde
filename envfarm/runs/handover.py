"""Puts a checkpoint in a release folder, as the next candidate."""

import fcntl
import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

from envfarm.errors import InputError
from envfarm.inputs import unreadable
from envfarm.runs.disk import flush
from envfarm.runs.origin import model_files
from envfarm.runs.releases import CANDIDATES, DECISIONS, Decision, Stage, changing, deciding
from envfarm.runs.releases import standing as standing

_INCOMING = ".incoming"
_NAME_CHARS = 60


def hand_over(release_dir: Path, checkpoint: Path, name: str, *, may_link: bool = True) -> str:
    """Returns the candidate's id. It takes the place of one that still waits for the gates.

    The checkpoint may be deleted afterwards. With `may_link` it must never be written to again.
    """
    files = _files_of(checkpoint)
    prepare(release_dir)
    with changing(release_dir), (release_dir / f"{_INCOMING}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        incoming = release_dir / _INCOMING
        shutil.rmtree(incoming, ignore_errors=True)
        try:
            _gather(files, incoming / "model", may_link)
            return _enter(release_dir, incoming, name, checkpoint)
        finally:
            shutil.rmtree(incoming, ignore_errors=True)


def prepare(release_dir: Path) -> None:
    """Makes the folder, but never out of one that holds something else."""
    try:
        release_dir.mkdir(parents=True, exist_ok=True)
        others = any(release_dir.glob("[!.]*"))
        if others and not (release_dir / DECISIONS).exists():
            raise InputError(f"{release_dir}: not empty, and not a release folder")
        (release_dir / DECISIONS).open("a").close()
        (release_dir / CANDIDATES).mkdir(exist_ok=True)
    except OSError as error:
        raise unreadable(release_dir, error) from None


def _files_of(checkpoint: Path) -> list[Path]:
    """Without the optimiser's state, which is in a folder of its own."""
    if not os.path.isdir(checkpoint):
        raise InputError(f"{checkpoint}: no such model folder")
    files = model_files(str(checkpoint))
    if checkpoint / "config.json" not in files:
        raise InputError(f"{checkpoint}: not a model folder, as it has no config.json")
    return files


def _gather(files: list[Path], folder: Path, may_link: bool) -> None:
    folder.mkdir(parents=True)
    for file in files:
        if may_link:
            with suppress(OSError):
                os.link(file.resolve(), folder / file.name)
                continue
        shutil.copyfile(file, folder / file.name)
    flush([*folder.iterdir(), folder, folder.parent])


def _enter(release_dir: Path, incoming: Path, name: str, source: Path) -> str:
    label = re.sub(r"[^A-Za-z0-9_.]+", "-", name)[-_NAME_CHARS:].strip("-") or "model"
    with deciding(release_dir) as (found, decisions):
        number, waiting = f"{len(found.fates) + 1:04}", found.at(Stage.WAITING)
        for unrecorded in (release_dir / CANDIDATES).glob(f"{number}-*"):
            shutil.rmtree(unrecorded)
        id_ = f"{number}-{label}"
        incoming.rename(found.home(id_))
        flush([release_dir / CANDIDATES])
        for older in waiting:
            reason = f"{id_} came before its turn"
            decisions.append(Decision(candidate=older, stage=Stage.SUPERSEDED, reason=reason))
        reason = f"handed over from {source.absolute()}"
        decisions.append(Decision(candidate=id_, stage=Stage.WAITING, reason=reason))
    for older in waiting:
        shutil.rmtree(found.home(older), ignore_errors=True)
    return id_
