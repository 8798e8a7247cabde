"""A project's name, version and requirements, read from its files without running any."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from email.parser import HeaderParser
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from envfarm.authoring.synthesis.config_files import table, text_of
from envfarm.files import Tree

_TEST_GROUPS = ("test", "tests", "testing")
_REQUIREMENTS_FILE = re.compile(
    r"(?:(tests?)/)?(?:(\w+)[-_])?requirements(?:[-_/](\w+))?\.txt", re.IGNORECASE
)
# Listed beside what tests need, but never imported by them.
_TOOLS = re.compile(
    r"(pytest-(cov|xdist|randomly|sugar|checkdocs|enabler|ruff|mypy|black|flake8|runner)"
    r"|coverage|coveralls|codecov|covdefaults|tox|nox|black|ruff|flake8|isort|mypy|pyright|pylint"
    r"|pre-commit|sphinx|mkdocs|furo|twine|build|wheel|pip|types|bump2?version|ipython)(-.*)?"
)
_GUEST = {"python_version": "3.11", "python_full_version": "3.11.2", "sys_platform": "linux"}
_GUEST_PYTEST = "7.2.1"


@dataclass
class Metadata:
    name: str = ""
    version: str = ""
    groups: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    """Requirements by their extra or group. Those under "" are always needed."""

    def add(self, name: object, version: object, groups: dict[str, Any]) -> None:
        self.name = self.name or (name if isinstance(name, str) else "")
        is_version = isinstance(version, str) and re.fullmatch(r"\d[\w.+!-]*", version)
        self.version = self.version or (str(version) if is_version else "")
        for group, lines in groups.items():
            self.groups[canonicalize_name(str(group))] += _lines(lines)

    def requirements(self) -> list[str]:
        """What the tests need besides the bundled image. Never the project itself."""
        groups = ["", *([name for name in _TEST_GROUPS if self.groups[name]] or ["dev"])]
        found = set()
        for group in groups:
            for each in _applicable(self.groups[group] + self.groups[""], group):
                name = canonicalize_name(each.name)
                if name == canonicalize_name(self.name):
                    groups += sorted(set(map(canonicalize_name, each.extras)) - set(groups))
                elif not _is_spare(name, each, group):
                    each.name, each.marker = name, None
                    found.add(str(each))
        return sorted(found)


def read_metadata(files: Tree) -> Metadata:
    metadata = Metadata()
    for read in (_pkg_info, _pyproject, _poetry, _setup_cfg, _setup_py, _requirements_files):
        read(files, metadata)
    return metadata


def _is_spare(name: str, requirement: Requirement, group: str) -> bool:
    if name == "pytest":
        return _GUEST_PYTEST in requirement.specifier
    return bool(group and _TOOLS.fullmatch(name))


def _lines(value: object) -> list[str]:
    values = value.splitlines() if isinstance(value, str) else value
    return [v for v in values if isinstance(v, str)] if isinstance(values, list | tuple) else []


def _applicable(lines: Iterable[str], extra: str) -> Iterator[Requirement]:
    """Options, paths and URLs are passed over, as they could bring in the project's own code."""
    for line in lines:
        with suppress(InvalidRequirement, ValueError):
            each = Requirement(re.split(r"\s(?:#|--|\\)", line)[0].strip())
            if not each.url and (
                not each.marker or each.marker.evaluate(_GUEST | {"extra": extra})
            ):
                yield each


def _pkg_info(files: Tree, metadata: Metadata) -> None:
    headers = HeaderParser().parsestr(text_of(files, "PKG-INFO"))
    groups = defaultdict(list)
    for line in map(str, headers.get_all("Requires-Dist", [])):
        extra = re.search(r"""extra\s*==\s*['"](.+?)['"]""", line)
        groups[extra[1] if extra else ""].append(line)
    metadata.add(headers["Name"], headers["Version"], groups)


def _pyproject(files: Tree, metadata: Metadata) -> None:
    project = table(files, "pyproject.toml", "project")
    extras = table(files, "pyproject.toml", "project", "optional-dependencies")
    groups = {"": project.get("dependencies"), **extras}
    metadata.add(project.get("name"), project.get("version"), groups)
    metadata.add("", "", table(files, "pyproject.toml", "dependency-groups"))


def _poetry(files: Tree, metadata: Metadata) -> None:
    """By name alone, as its version syntax is not pip's."""
    top = ("pyproject.toml", "tool", "poetry")
    places = {"": ("dependencies",), "dev": ("dev-dependencies",)}
    named = {group: ("group", group, "dependencies") for group in table(files, *top, "group")}
    poetry = table(files, *top)
    for group, keys in (*places.items(), *named.items()):
        needs = table(files, *top, *keys)
        names = [name for name, rule in needs.items() if name != "python" and isinstance(rule, str)]
        metadata.add(poetry.get("name"), poetry.get("version"), {group: names})


def _setup_cfg(files: Tree, metadata: Metadata) -> None:
    keys = table(files, "setup.cfg", "metadata") | table(files, "setup.cfg", "options")
    keys["extras_require"] = table(files, "setup.cfg", "options.extras_require")
    _setuptools(keys, metadata)


def _setup_py(files: Tree, metadata: Metadata) -> None:
    """Arguments that are literals, or names for them."""
    try:
        nodes = list(ast.walk(ast.parse(text_of(files, "setup.py"))))
    except (SyntaxError, ValueError, RecursionError):
        return
    named = {ast.unparse(n.targets[0]): n.value for n in nodes if isinstance(n, ast.Assign)}
    calls = (n for n in nodes if isinstance(n, ast.Call) and ast.unparse(n.func).endswith("setup"))
    keys = {}
    for keyword in (keyword for call in calls for keyword in call.keywords):
        with suppress(ValueError, TypeError):
            value = named.get(ast.unparse(keyword.value), keyword.value)
            keys[str(keyword.arg)] = ast.literal_eval(value)
    _setuptools(keys, metadata)


def _setuptools(keys: dict[str, Any], metadata: Metadata) -> None:
    groups = {"": keys.get("install_requires"), "test": keys.get("tests_require")}
    metadata.add(keys.get("name"), keys.get("version"), groups)
    if isinstance(extras := keys.get("extras_require"), dict):
        metadata.add("", "", extras)


def _requirements_files(files: Tree, metadata: Metadata) -> None:
    for match in filter(None, map(_REQUIREMENTS_FILE.fullmatch, files)):
        group = next(filter(None, match.groups()), "")
        # Beside real metadata, a bare requirements.txt is a developer's own environment.
        if group or not metadata.groups[""]:
            metadata.add("", "", {group or "test": text_of(files, match[0])})
