"""The repository's pytest settings, without those that a grader cannot run under."""

import re
import shlex
from dataclasses import dataclass
from typing import Self

from envfarm.authoring.synthesis.config_files import table
from envfarm.errors import InputError
from envfarm.files import Tree

_PLACES = (
    ("pytest.toml", "pytest"),
    (".pytest.toml", "pytest"),
    ("pytest.ini", "pytest"),
    (".pytest.ini", "pytest"),
    ("pyproject.toml", "tool", "pytest", "ini_options"),
    ("pyproject.toml", "tool", "pytest"),
    ("tox.ini", "pytest"),
    ("setup.cfg", "tool:pytest"),
)
# Paths are applied by the overlay, and the rest would stop a run for a plugin that it lacks.
_DROPPED = {"pythonpath", "testpaths", "minversion", "required_plugins", "strict", "strict_config"}
_LINE_LISTS = {"markers", "filterwarnings", "env"}
_KEPT_OPTION = re.compile(r"(-[mk]|-p(?= ?no:)|--(?:import-mode|asyncio-mode|deselect)\b).*", re.S)
_TAKES_A_VALUE = {"-m", "-k", "-p", "--import-mode", "--asyncio-mode", "--deselect"}


@dataclass(frozen=True)
class PytestConfig:
    values: dict[str, str]

    @classmethod
    def of(cls, files: Tree) -> Self:
        found = next(filter(None, (table(files, *place) for place in _PLACES)), {})
        return cls({k: _as_ini(k, v) for k, v in found.items() if not isinstance(v, dict)})

    def words(self, key: str) -> list[str]:
        try:
            return shlex.split(self.values.get(key, ""), comments=True)
        except ValueError as error:
            raise InputError(f"pytest's config: {key}: {str(error).lower()}") from None

    def to_ini(self) -> str:
        values = {key: value for key, value in self.values.items() if key not in _DROPPED}
        values |= {"addopts": shlex.join(self._options()), "filterwarnings": self._filters()}
        kept = ((key, value.strip().replace("\n", "\n    ")) for key, value in values.items())
        return "[pytest]\n" + "".join(f"{key} = {value}\n" for key, value in kept if value)

    def _options(self) -> list[str]:
        """Those that say which tests there are. Coverage, linters, xdist and the like go."""
        words, kept = iter(self.words("addopts")), []
        for word in words:
            option = [word, next(words, "")] if word in _TAKES_A_VALUE else [word]
            if _KEPT_OPTION.fullmatch(" ".join(option)):
                kept += option
        return kept

    def _filters(self) -> str:
        """A filter that names its class by a module imports that before the overlay is made."""
        filters = self.values.get("filterwarnings", "").strip().splitlines()
        kept = [line for line in filters if "." not in "".join(line.split(":")[2:3])]
        if kept != filters:
            # Without its exceptions, it would fail tests that pass.
            kept = [line for line in kept if line.strip() != "error"]
        return "\n".join(kept)


def _as_ini(key: str, value: object) -> str:
    if not isinstance(value, list):
        return str(value)
    return "\n".join(map(str, value)) if key in _LINE_LISTS else shlex.join(map(str, value))
