"""What a bundle holds. Its files are laid end to end, and cut into parts of one size."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, TypeVar

from pydantic import BaseModel, Field, ValidationError

from envfarm.cache.manifest import NAME as ENTRY_FILE
from envfarm.errors import InputError
from envfarm.files import RelativePath

ModelT = TypeVar("ModelT", bound=BaseModel)

PART_BYTES = 8 << 20
MOST_FILES = 100_000

_LEFT_OUT = (ENTRY_FILE, ".git")


class Member(BaseModel, frozen=True):
    path: RelativePath
    size: int = Field(ge=0)
    mode: int = Field(ge=0, le=0o777)


class Manifest(BaseModel, frozen=True):
    stamp: str
    """Differs with each upload."""
    label: str = ""
    """Which build of a snapshot it is."""
    part_bytes: int = Field(gt=0, le=1 << 28)
    files: list[Member] = Field(max_length=MOST_FILES)
    parts: dict[int, Annotated[str, Field(pattern="^[0-9a-f]{64}$")]]
    """The SHA-256 of each part's object. A part of zeros has none."""
    stored_bytes: int


def encode(record: BaseModel) -> bytes:
    """A line with the hash of the JSON that follows it."""
    body = record.model_dump_json().encode()
    return b"%s\n%s" % (sha256(body).encode(), body)


def decode(kind: type[ModelT], data: bytes | None) -> ModelT | None:
    """None if it is missing or damaged."""
    digest, _, body = (data or b"").partition(b"\n")
    try:
        return kind.model_validate_json(body) if sha256(body).encode() == digest else None
    except ValidationError:
        return None


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def members_of(folder: Path) -> list[Member]:
    """Links are followed, as a model from the hub is a folder of them."""
    members = []
    for path in _files(folder):
        status, name = path.stat(), str(path.relative_to(folder))
        members.append(Member(path=name, size=status.st_size, mode=status.st_mode & 0o777))
        if len(members) > MOST_FILES:
            raise InputError(f"{folder} has over {MOST_FILES:,} files, which is too many to send")
    return members


def _files(folder: Path, above: tuple[str, ...] = ()) -> Iterator[Path]:
    if (real := os.path.realpath(folder)) in above:
        return
    for path in sorted(folder.iterdir()):
        if path.name in _LEFT_OUT:
            continue
        if path.is_dir():
            yield from _files(path, (*above, real))
        elif path.is_file():
            yield path
