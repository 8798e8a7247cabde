"""Images: read-only root disks, addressed by content.

A name gives a `Source` (a recipe, a Dockerfile, an archive or a reference), which gives an `Image`.
"""

from envfarm import cache
from envfarm.farm.images.image import Image, file_digest
from envfarm.farm.images.names import recipe_for
from envfarm.farm.images.recipes import bundled_recipes
from envfarm.farm.images.shelf import recent_source
from envfarm.farm.images.source import NotBuilt, building, peeking
from envfarm.image_names import local_path

__all__ = [
    "Image",
    "built_image",
    "bundled_recipes",
    "check_image",
    "content_digest",
    "file_digest",
    "get_image",
    "recipe_for",
]


def check_image(name: str) -> None:
    """Raises `InputError` if the image cannot be made. Builds nothing; cheap for each task."""
    recent_source(name)


def content_digest(name: str) -> str:
    """Of a user's own files, wherever they lie. It is the same on every machine."""
    # A bundled recipe may gain a package in a later release, and old runs must still regrade.
    return recent_source(name).own_digest if local_path(name) else cache.key(name)


async def get_image(name: str) -> Image:
    return await recent_source(name).image(building)


async def built_image(name: str) -> Image | None:
    """Never builds."""
    try:
        return await recent_source(name).image(peeking)
    except NotBuilt:
        return None
