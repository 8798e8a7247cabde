"""What a task's `image` names, as far as its spelling tells."""

import os
import posixpath
import re
from enum import StrEnum
from pathlib import Path

BUNDLED_PREFIX = "envfarm/"

_DOCKERFILE = re.compile(r"(docker|container)file(\..+)?|.+\.(docker|container)file")
_TRANSPORTS = ("oci-archive:", "docker-archive:", "oci:")


class ImageKind(StrEnum):
    BUNDLED = "bundled"
    RECIPE = "recipe"
    DOCKERFILE = "dockerfile"
    ARCHIVE = "archive"
    REFERENCE = "reference"


def kind_of(image: str) -> ImageKind:
    name = posixpath.basename(image).lower()
    if image.startswith(_TRANSPORTS) or name.endswith(".tar"):
        return ImageKind.ARCHIVE
    if name.endswith(".toml"):
        return ImageKind.RECIPE
    if _DOCKERFILE.fullmatch(name) and "://" not in image:
        return ImageKind.DOCKERFILE
    is_bare = not re.search("[/:@]", image.removeprefix(BUNDLED_PREFIX))
    return ImageKind.BUNDLED if is_bare else ImageKind.REFERENCE


def local_path(image: str) -> str | None:
    """The file or folder on this host that the image is made from, if there is one."""
    if kind_of(image) in (ImageKind.BUNDLED, ImageKind.REFERENCE):
        return None
    return image.removeprefix(_transport(image))


def with_path(image: str, path: str) -> str:
    """The same kind of local image, at another place."""
    return _transport(image) + path


def anchored(image: str, base: Path) -> str:
    """Makes a local image relative to `base`."""
    path = local_path(image)
    return image if path is None else with_path(image, os.path.join(base.absolute(), path))


def _transport(image: str) -> str:
    return next((prefix for prefix in _TRANSPORTS if image.startswith(prefix)), "")
