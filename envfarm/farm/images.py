"""Images: read-only root disks, built from Debian recipes and addressed by content."""

import asyncio
import hashlib
import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache as memoize
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from envfarm import cache
from envfarm.errors import InputError
from envfarm.farm import host
from envfarm.inputs import Strict, matching, read_toml, suggest, unreadable, validate
from envfarm.paths import bundled
from envfarm.task import is_recipe_path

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

_DebianName = Annotated[str, matching(r"[a-z0-9][a-z0-9+.-]*", "a Debian name, in lower case")]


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
    entry: cache.Entry
    env: Mapping[str, str] = field(default_factory=dict, hash=False)
    workdir: str | None = None
    user: str | None = None


@memoize
def bundled_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(bundled("images").glob("*.toml"))}


def recipe_for(name: str) -> Recipe:
    """`name` is a bundled recipe, or a path that ends in `.toml`. Cheap to call for each task."""
    if is_recipe_path(name):
        return _read_recipe(name, _version_of(name))
    if name not in (recipes := bundled_recipes()):
        raise InputError(f"unknown image '{name}'{suggest(name, recipes)}")
    return _read_recipe(recipes[name], None)


def check_image(name: str) -> None:
    """Raises `InputError` if the image cannot be made. Builds nothing; cheap for each task."""
    recipe_for(name)


async def get_image(name: str) -> Image:
    recipe = recipe_for(name)
    entry = await cache.entry("images", _key(recipe), lambda folder: _build(name, recipe, folder))
    return _image_in(entry, recipe)


async def built_image(name: str) -> Image | None:
    """Never builds."""
    recipe = recipe_for(name)
    entry = await cache.peek("images", _key(recipe))
    return _image_in(entry, recipe) if entry else None


@memoize
def _read_recipe(path: Path | str, version: object) -> Recipe:
    return validate(Recipe, read_toml(Path(path)), path)


def _version_of(path: str) -> object:
    """Changes when the file is edited, or when the path comes to mean another file."""
    try:
        status = os.stat(path)
    except OSError as error:
        raise unreadable(Path(path), error) from None
    except ValueError:
        raise InputError(f"{path}: not a valid path") from None
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def _key(recipe: Recipe) -> str:
    return cache.key(recipe.suite, sorted(recipe.packages), _BUILD_OPTIONS, _PACK_OPTIONS)


def _image_in(entry: cache.Entry, recipe: Recipe) -> Image:
    return Image(entry.path / "root.squashfs", (entry.path / "sha256").read_text(), recipe, entry)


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
