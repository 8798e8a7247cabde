"""This machine's stand-ins for images in registries."""

import os
import posixpath
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from envfarm.errors import InputError
from envfarm.farm.images.references import Reference
from envfarm.farm.images.source import version_of
from envfarm.image_names import anchored
from envfarm.inputs import Strict, read_toml, validate

VARIABLE = "ENVFARM_IMAGE_MAP"


class _File(Strict):
    format: Literal[1] = 1
    images: dict[str, Annotated[str, Field(min_length=1, max_length=4096)]]


class ImageMap:
    def __init__(self, path: Path | None = None) -> None:
        self.path = path
        self.images = validate(_File, read_toml(path), path).images if path else {}
        self._patterns = [key for key in self.images if "*" in key or "?" in key]

    def look_up(self, reference: Reference) -> tuple[str, str] | None:
        """The key that matches, and its image. A name wins over a pattern."""
        names = reference.spellings()
        keys = [name for name in names if name in self.images] or [
            key for key in self._patterns if any(fnmatchcase(name, key) for name in names)
        ]
        if not (keys and self.path):
            return None
        image = self.images[keys[0]].replace("{tag}", reference.tag)
        image = image.replace("{name}", posixpath.basename(reference.repository))
        return keys[0], anchored(image, self.path.parent)


_EMPTY = ImageMap()


def current_map() -> ImageMap:
    if not (path := os.environ.get(VARIABLE)):
        return _EMPTY
    try:
        return _read(path := os.path.expanduser(path), version_of(path))
    except InputError as error:
        raise InputError(f"{VARIABLE}: {error}") from None


@lru_cache(maxsize=4)
def _read(path: str, version: object) -> ImageMap:
    return ImageMap(Path(path))
