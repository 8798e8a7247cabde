"""Where an export goes. It appears whole or not at all, and never in place of a run's own files."""

import os
import re
import secrets
import shutil
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from envfarm.errors import InputError
from envfarm.inputs import unreadable
from envfarm.runs import rows
from envfarm.runs.disk import flush
from envfarm.runs.ledger import split_id

STDOUT = ("-", "/dev/stdout")

_RUN_FILES = (
    *(rows.RUN, rows.EPISODES, rows.METRICS, rows.TIMELINE, rows.LOCK),
    *(rows.TRANSCRIPTS, rows.SUBMISSIONS, rows.PROMPTS, rows.CHECKPOINTS, rows.WEIGHTS),
    *(rows.REGRADES, rows.SCRATCH, "tensorboard", "wandb"),
)
_SIGNATURE_BYTES = 256


def names_a_folder(out: str) -> bool:
    return out not in STDOUT and (out.endswith("/") or os.path.isdir(out))


def is_a_stream(out: str) -> bool:
    """Such as a pipe or `/dev/null`, which is written to and never replaced."""
    return out in STDOUT or (
        os.path.exists(out) and not (os.path.isfile(out) or os.path.isdir(out))
    )


@contextmanager
def new_file(out: str, run: Path) -> Iterator[BinaryIO]:
    if is_a_stream(out):
        is_stdout = out in STDOUT
        with open(sys.stdout.fileno() if is_stdout else out, "wb", closefd=not is_stdout) as stream:
            yield stream
        return
    if names_a_folder(out):
        raise InputError(f"{out}: is a folder, and this format is one file")
    path = _destination(out, run)
    draft = _draft_in(path.parent)
    try:
        with _refusing(out):
            path.parent.mkdir(parents=True, exist_ok=True)
            replaces = path.exists()
            draft.touch(exist_ok=False)
        with draft.open("wb") as file:
            if replaces:
                shutil.copymode(path, draft)
            yield file
        flush([draft])
        draft.replace(path)
    finally:
        if os.path.exists(draft):
            draft.unlink()


@contextmanager
def new_folder(out: str, run: Path, signature: re.Pattern[bytes]) -> Iterator[Path]:
    """It replaces an older export, whose files are `ID.json` and begin with `signature`."""
    path = _destination(out, run)
    # A folder that exists may be a mount point or someone's working directory, so it stays.
    stays = os.path.exists(path)
    draft = _draft_in(path if stays else path.parent)
    try:
        with _refusing(out):
            if stays:
                _check_replaceable(out, signature)
            draft.mkdir(parents=True)
        yield draft
        if stays:
            _check_replaceable(out, signature)
            _replace_files(path, draft)
        else:
            draft.rename(path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _destination(out: str, run: Path) -> Path:
    path = Path(os.path.realpath(out))
    for owner in (run, *(folder for folder in path.parents if os.path.exists(folder / rows.RUN))):
        if any(path.is_relative_to(os.path.realpath(owner / name)) for name in _RUN_FILES):
            raise InputError(f"{out}: belongs to the run in {owner}; choose another -o")
    return path


def _draft_in(folder: Path) -> Path:
    return folder / f".envfarm-export-{secrets.token_hex(4)}"


@contextmanager
def _refusing(out: str) -> Iterator[None]:
    try:
        yield
    except FileExistsError as error:
        raise InputError(f"{out}: {error.filename} is not a folder") from None
    except OSError as error:
        raise unreadable(out, error) from None


def _check_replaceable(out: str, signature: re.Pattern[bytes]) -> None:
    if not os.path.isdir(out):
        raise InputError(f"{out}: is a file; name a folder, or a .json or .jsonl file")
    for entry in _visible(out):
        # An export under a name that its user chose is not part of a folder's.
        is_named_so = entry.name.endswith(".json") and split_id(entry.name.removesuffix(".json"))
        if not (
            is_named_so and entry.is_file(follow_symlinks=False) and signature.match(_head(entry))
        ):
            raise InputError(
                f"{out}: holds {entry.name}, which no export to a folder wrote; choose another -o"
            )


def _head(entry: os.DirEntry[str]) -> bytes:
    with open(entry, "rb") as file:
        return file.read(_SIGNATURE_BYTES)


def _visible(folder: Path | str) -> Iterator[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        yield from (entry for entry in entries if not entry.name.startswith("."))


def _replace_files(folder: Path, draft: Path) -> None:
    """By now the export is whole, and a stop would only leave half of it."""
    stops = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    handlers = {number: signal.signal(number, signal.SIG_IGN) for number in stops}
    try:
        for entry in _visible(folder):
            os.unlink(entry)
        for entry in _visible(draft):
            os.rename(entry, folder / entry.name)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
