"""What an image is made from."""

import os
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from functools import cached_property
from pathlib import Path

from envfarm import cache
from envfarm.cache.building import Build
from envfarm.errors import InputError
from envfarm.farm.images.image import Image, image_in
from envfarm.inputs import unreadable

Store = Callable[[str, Build], Awaitable[Image]]
"""Gives the image that has a key, and may build it."""


class NotBuilt(Exception):
    pass


class Source(ABC):
    """Making one checks it and is cheap. Its contents are hashed once, when first needed."""

    bases: Sequence["Source"] = ()

    @property
    @abstractmethod
    def own_digest(self) -> str:
        """Of what it adds to its bases. It does not depend on paths."""

    @abstractmethod
    async def image(self, store: Store) -> Image: ...

    @cached_property
    def identity(self) -> str:
        """Sources with the same identity give the same image."""
        return cache.key(self.own_digest, [base.identity for base in self.bases])


async def building(key: str, build: Build) -> Image:
    return image_in(await cache.entry("images", key, build))


async def peeking(key: str, build: Build) -> Image:
    if entry := await cache.peek("images", key):
        return image_in(entry)
    raise NotBuilt


def version_of(path: str | Path) -> object:
    """Changes when the file is edited, or when the path comes to mean another file."""
    try:
        status = os.stat(path)
    except OSError as error:
        raise unreadable(Path(path), error) from None
    except ValueError:
        raise InputError(f"{path}: not a valid path") from None
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns
