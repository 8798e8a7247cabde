"""Writes files so that a crash leaves them whole."""

import base64
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from envfarm.errors import FarmError


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FarmError(f"cannot write the run in {folder}: {error.strerror}") from error


def write_json(path: Path, value: object) -> None:
    """A reader sees the old file or the new one, whole."""
    with writing(path.parent):
        draft_of(path).write_text(to_json(value, indent=2))
        draft_of(path).replace(path)


def draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.new")


def append_rows(path: Path, rows: Iterable[object]) -> None:
    with writing(path.parent), path.open("ab") as file:
        file.write("".join(map(to_json, rows)).encode())


def flush(paths: Iterable[Path | str]) -> None:
    """Returns once these files and folders would outlast a power cut."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def to_json(value: object, indent: int | None = None) -> str:
    # Not pydantic's encoder, which refuses the file names that are not UTF-8.
    return json.dumps(value, indent=indent, default=lambda b: base64.b64encode(b).decode()) + "\n"
