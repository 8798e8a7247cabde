"""From an image's name to its source."""

import os
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from envfarm.errors import InputError
from envfarm.farm.images.building import Built
from envfarm.farm.images.context import check_sources
from envfarm.farm.images.debian import Debian
from envfarm.farm.images.dockerfile import Dockerfile, parse_dockerfile
from envfarm.farm.images.image_map import current_map
from envfarm.farm.images.instructions import Fault
from envfarm.farm.images.pulling import Archive, Pulled
from envfarm.farm.images.recipes import ADD_PIP, FromRecipe, Recipe, bundled_recipes, read_recipe
from envfarm.farm.images.references import parse_reference
from envfarm.farm.images.source import Source
from envfarm.image_names import BUNDLED_PREFIX, ImageKind, kind_of, local_path
from envfarm.inputs import read_text, suggest


class _Use(NamedTuple):
    files: tuple[str, ...] = ()
    """Those that led here, each of which starts from the next."""
    is_built_on: bool = False

    def through(self, path: str, *, builds: bool) -> "_Use":
        if (absolute := os.path.abspath(path)) in self.files:
            raise InputError(f"{path} builds on itself")
        return _Use((*self.files, absolute), self.is_built_on or builds)


_DIRECT = _Use()


def source_of(name: str, use: _Use = _DIRECT) -> Source:
    """Reads recipes and Dockerfiles as they are now. Raises `InputError`."""
    if "\0" in name:
        raise InputError(f"{name}: not a valid path")
    match kind_of(name):
        case ImageKind.BUNDLED | ImageKind.RECIPE:
            return _recipe(name, use)
        case ImageKind.DOCKERFILE:
            return _dockerfile(name, use)
        case ImageKind.ARCHIVE:
            return Archive(name)
        case ImageKind.REFERENCE:
            return _reference(name, use)


def recipe_for(name: str) -> Recipe:
    """`name` is a bundled recipe, or a path that ends in `.toml`."""
    if kind_of(name) is ImageKind.RECIPE:
        return read_recipe(name)
    if (short := name.removeprefix(BUNDLED_PREFIX)) not in (recipes := bundled_recipes()):
        hint = suggest(short, recipes)
        hint += "" if hint.endswith("?") else ", or give a path, or a reference with its tag"
        raise InputError(f"unknown image '{name}'{hint}")
    return read_recipe(recipes[short])


def _recipe(name: str, use: _Use) -> Source:
    recipe, name = recipe_for(name), name.removeprefix(BUNDLED_PREFIX)
    if recipe.suite:
        base: Source = Debian(name, recipe.suite, recipe.packages)
        # An image that others build on has pip, as Python's official images do.
        if recipe.pip or ("python3" in recipe.packages and (use.is_built_on or recipe.run)):
            base = FromRecipe(f"{name} with pip", ADD_PIP, base)
        return FromRecipe(name, recipe, base)
    use = use.through(name, builds=bool(recipe.packages or recipe.pip or recipe.run))
    try:
        if local_path(str(recipe.base)):
            raise InputError("should be a bundled recipe or an image reference")
        return FromRecipe(name, recipe, source_of(str(recipe.base), use))
    except InputError as error:
        raise InputError(f"{name}: base: {error}") from None


def _dockerfile(path: str, use: _Use) -> Source:
    try:
        dockerfile = _parsed(read_text(Path(path)))
    except Fault as fault:
        raise InputError(f"{path}:{fault}") from None
    check_sources(path, dockerfile.sources)
    use, bases = use.through(path, builds=True), []
    for name, line in dockerfile.bases.items():
        try:
            bases.append(_reference(name, use))
        except InputError as error:
            raise InputError(f"{path}:{line}: {error}") from None
    return Built(path, dockerfile, bases, lambda step: f"{path}:{step.line}: {step.keyword}")


@lru_cache(maxsize=256)
def _parsed(text: str) -> Dockerfile:
    return parse_dockerfile(text)


def _reference(name: str, use: _Use) -> Source:
    # Whoever owns this name in a registry is a stranger.
    if name.startswith(BUNDLED_PREFIX) and not local_path(name):
        return _recipe(name.removesuffix(":latest"), use)
    reference, images = parse_reference(name.removeprefix("docker://")), current_map()
    if not (found := images.look_up(reference)):
        return Pulled(reference)
    key, image = found
    try:
        if kind_of(image) is ImageKind.REFERENCE:
            return Pulled(parse_reference(image))
        return source_of(image, use)
    except InputError as error:
        raise InputError(f'{images.path}: images."{key}": {error}') from None
