"""A built image, and how it lies in the cache."""

import asyncio
import hashlib
import json
import posixpath
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from envfarm import cache

DISK = "root.squashfs"
PACK_OPTIONS = (
    # An emulated guest pays dearly for anything stronger.
    *("-comp", "lz4"),
    *("-root-mode", "755", "-root-uid", "0", "-root-gid", "0"),
    # Both features have races in mksquashfs, which corrupt files and leave its status at 0.
    *("-no-duplicates", "-no-tailends"),
)
ARCHITECTURE = "amd64"

_DIGEST = "sha256"
_CONFIG = "config.json"


@dataclass(frozen=True, eq=False)
class Image:
    disk: Path
    digest: str
    entry: cache.Entry
    env: Mapping[str, str] = field(default_factory=dict)
    workdir: str | None = None
    user: str | None = None
    shell: tuple[str, ...] = ()
    """What a Dockerfile that builds on it runs its commands with, if not /bin/sh."""
    warm: tuple[str, ...] = ()

    @property
    def oci_config(self) -> dict[str, object]:
        return {
            "Env": [f"{name}={value}" for name, value in self.env.items()],
            "WorkingDir": self.workdir or "",
            "User": self.user or "",
            "Shell": self.shell or None,
        }


async def seal(folder: Path, oci_config: Mapping[str, Any]) -> None:
    """Completes a cache entry that has its disk."""
    (folder / _CONFIG).write_text(json.dumps(oci_config))
    (folder / _DIGEST).write_text(await asyncio.to_thread(file_digest, folder / DISK))


def image_in(entry: cache.Entry) -> Image:
    path = entry.path / _CONFIG
    config = json.loads(path.read_bytes()) if path.exists() else {}
    workdir = posixpath.normpath("/" + (config.get("WorkingDir") or "").lstrip("/"))
    return Image(
        entry.path / DISK,
        (entry.path / _DIGEST).read_text(),
        entry,
        env=dict(pair.split("=", 1) for pair in config.get("Env") or () if "=" in pair),
        workdir=None if workdir == "/" else workdir,
        user=config.get("User") or None,
        shell=tuple(config.get("Shell") or ()),
    )


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
