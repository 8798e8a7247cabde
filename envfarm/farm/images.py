"""Images: read-only root disks, built from Debian recipes and addressed by content."""

import asyncio
import hashlib
import logging
from dataclasses import dataclass
from functools import cache as memoize
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from envfarm import cache
from envfarm.errors import InputError
from envfarm.farm import host
from envfarm.inputs import Strict, read_toml, suggest, validate
from envfarm.paths import bundled

_log = logging.getLogger(__name__)

_BUILD_OPTIONS = (
    "--variant=apt",
    "--dpkgopt=path-exclude=/usr/share/doc/*",
    "--dpkgopt=path-exclude=/usr/share/locale/*",
    # mmdebstrap copies both files from the host.
    '--customize-hook=rm -f "$1/etc/resolv.conf" "$1/etc/hostname"',
)
# LZ4, because an emulated guest pays dearly for anything stronger.
_PACK_OPTIONS = ("-tar", "-comp", "lz4", "-root-mode", "755", "-root-uid", "0", "-root-gid", "0")

_DebianName = Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9+.-]*$")]


class Recipe(Strict):
    format: Literal[1] = 1
    suite: _DebianName
    packages: list[_DebianName] = Field(min_length=1)
    warm: list[str] = Field(default_factory=list)


@dataclass(frozen=True)
class Image:
    disk: Path
    digest: str
    recipe: Recipe


@memoize
def recipe_for(name: str) -> Recipe:
    recipes = {path.stem: path for path in bundled("images").glob("*.toml")}
    if name not in recipes:
        raise InputError(f"unknown image '{name}'{suggest(name, recipes)}")
    return validate(Recipe, read_toml(recipes[name]), recipes[name])


async def get_image(name: str) -> Image:
    recipe = recipe_for(name)
    key = cache.key(recipe.suite, sorted(recipe.packages), _BUILD_OPTIONS, _PACK_OPTIONS)
    folder = await cache.entry("images", key, lambda folder: _build(name, recipe, folder))
    return Image(folder / "root.squashfs", (folder / "sha256").read_text(), recipe)


async def _build(name: str, recipe: Recipe, folder: Path) -> None:
    host.check_platform()
    _log.info("building the %s image from Debian packages (once)", name)
    mmdebstrap, mksquashfs = host.require("mmdebstrap"), host.require("mksquashfs")
    archive, disk = folder / "root.tar", folder / "root.squashfs"
    include = f"--include={','.join(recipe.packages)}"
    await host.run([mmdebstrap, *_BUILD_OPTIONS, include, recipe.suite], stdout=archive)
    await host.run([mksquashfs, "-", disk, *_PACK_OPTIONS, "-quiet", "-mem", "256M"], stdin=archive)
    archive.unlink()
    (folder / "sha256").write_text(await asyncio.to_thread(file_digest, disk))


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
