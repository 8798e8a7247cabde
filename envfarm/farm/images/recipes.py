"""Recipes: images described by lists of packages."""

import json
from dataclasses import replace
from functools import cache as memoize
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from envfarm import cache
from envfarm.farm.images.building import Built
from envfarm.farm.images.dockerfile import Dockerfile, base_name
from envfarm.farm.images.image import Image
from envfarm.farm.images.instructions import Instruction
from envfarm.farm.images.source import Source, Store, version_of
from envfarm.inputs import Strict, matching, read_toml, validate
from envfarm.paths import bundled
from envfarm.task import Environment, ShellCommand, User, Workdir

_DebianName = Annotated[str, matching(r"[a-z0-9][a-z0-9+.-]*", "a Debian name, in lower case")]
_Requirement = Annotated[str, matching(r"[A-Za-z0-9][ -~]*", "a requirement, as in 'numpy==2.1.0'")]

_APT = (
    "apt-get update -q; DEBIAN_FRONTEND=noninteractive"
    ' apt-get install -qy --no-install-recommends "$@"; apt-get clean; rm -rf /var/lib/apt/lists/*'
)
_PIP = 'PIP_BREAK_SYSTEM_PACKAGES=1 python3 -m pip install --no-cache-dir "$@"'


class Recipe(Strict):
    format: Literal[1] = 1
    suite: _DebianName | None = None
    base: str | None = Field(default=None, min_length=1, max_length=4096)
    packages: list[_DebianName] = Field(default_factory=list, max_length=2000)
    pip: list[_Requirement] = Field(default_factory=list, max_length=2000)
    run: list[ShellCommand] = Field(default_factory=list, max_length=256)
    env: Environment = Field(default_factory=dict)
    workdir: Workdir | None = None
    user: User | None = None
    warm: list[str] = Field(default_factory=list)

    @model_validator(mode="after")
    def _has_one_start(self) -> Self:
        if (self.suite is None) == (self.base is None):
            raise ValueError("give either suite, as in 'bookworm', or base, as in 'python'")
        return self


# Debian's Python comes without pip, and refuses what pip installs outside a virtual environment.
ADD_PIP = Recipe(
    base="any",
    packages=["python3-pip", "python3-venv", "python-is-python3", "ca-certificates"],
    run=["rm -f /usr/lib/python3*/EXTERNALLY-MANAGED"],
)


class FromRecipe(Source):
    """`base` has the recipe's `packages` already, if it names a suite."""

    def __init__(self, name: str, recipe: Recipe, base: Source) -> None:
        self._name, self._recipe, self.bases = name, recipe, [base]

    @cached_property
    def own_digest(self) -> str:
        # Run directories store it, so keys that a recipe does not use must not change it.
        recipe = self._recipe
        rest = recipe.model_dump(exclude={"suite", "packages", "warm"}, exclude_defaults=True)
        return cache.key(recipe.suite, sorted(recipe.packages), recipe.warm, *rest.items())

    async def image(self, store: Store) -> Image:
        recipe, base = self._recipe, await self.bases[0].image(store)
        image = base = replace(base, env={**base.env, **recipe.env})
        if commands := _commands(recipe):
            image = await _steps(self._name, commands).image_on([replace(base, user=None)], store)
        return replace(
            image,
            env=base.env,
            workdir=recipe.workdir or base.workdir,
            user=recipe.user or base.user,
            warm=(*base.warm, *recipe.warm),
        )


def _commands(recipe: Recipe) -> dict[str, list[str]]:
    """Each script with its arguments, under the key that asks for it."""
    commands = {}
    if recipe.base and recipe.packages:
        commands["packages"] = [_APT, "sh", *sorted(recipe.packages)]
    if recipe.pip:
        commands["pip"] = [_PIP, "sh", *recipe.pip]
    return commands | {f"run[{index}]": [script] for index, script in enumerate(recipe.run)}


def _steps(name: str, commands: dict[str, list[str]]) -> Built:
    keys = list(commands)
    steps = [
        Instruction(index, "RUN", json.dumps(["/bin/sh", "-ec", *command]))
        for index, command in enumerate(commands.values())
    ]
    dockerfile = Dockerfile(stages=[[Instruction(0, "FROM", base_name(0)), *steps]])
    return Built(name, dockerfile, (), lambda step: f"{name}: {keys[step.line]}")


@memoize
def bundled_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(bundled("images").glob("*.toml"))}


def read_recipe(path: str | Path) -> Recipe:
    return _read(path, version_of(path))


@lru_cache(maxsize=1024)
def _read(path: str | Path, version: object) -> Recipe:
    return validate(Recipe, read_toml(Path(path)), path)
