"""A repository as all of its tasks see it: one workspace, one set of hidden tests."""

import posixpath
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from envfarm.authoring.synthesis.checkout import read_repository
from envfarm.authoring.synthesis.config_files import table
from envfarm.authoring.synthesis.functions import Function, functions_in
from envfarm.authoring.synthesis.layout import Layout
from envfarm.authoring.synthesis.metadata import Metadata, read_metadata
from envfarm.authoring.synthesis.pytest_config import PytestConfig
from envfarm.errors import InputError
from envfarm.farm.provision import MOST_LOOSE_BYTES, MOST_LOOSE_FILES
from envfarm.files import File, Tree, digest

# Room for a change that makes a file longer.
_MOST_BYTES = MOST_LOOSE_BYTES - (64 << 10)
_ASKS_FOR_METADATA = re.compile(rb"importlib[._]metadata|import metadata|pkg_resources")
_VERSION_FILE_KEYS = (
    ("tool", "setuptools_scm", "write_to"),
    ("tool", "setuptools_scm", "version_file"),
    ("tool", "hatch", "build", "hooks", "vcs", "version-file"),
)
_NO_VERSION = b'__version__ = version = "0.0.0"\n__version_tuple__ = version_tuple = (0, 0, 0)\n'


@dataclass(frozen=True)
class Project:
    root: Path
    name: str
    requirements: list[str]
    layout: Layout
    workspace: Tree
    tests: Tree
    trimmed: int
    """How many files were left out so that the workspace needs no snapshot of its own."""

    @classmethod
    def read(cls, root: Path) -> Self:
        files = read_repository(root)
        try:
            config, metadata = PytestConfig.of(files), read_metadata(files)
            layout = Layout.of(files, config)
            visible = _as_if_installed(files, metadata) | _without_tests(files, layout)
        except InputError as error:
            raise InputError(f"{root}: {error}") from None
        if not layout.test_files:
            raise InputError(f"{root}: has no tests that pytest would find, such as test_*.py")
        workspace = _fitted(visible, layout)
        tests = layout.tests_tree(files, workspace, config)
        name, trimmed = _slug(metadata.name or root.resolve().name), len(visible) - len(workspace)
        return cls(root, name, metadata.requirements(), layout, workspace, tests, trimmed)

    @property
    def digest(self) -> str:
        return digest(self.workspace | {f"/{path}": file for path, file in self.tests.items()})

    @property
    def shares_a_snapshot(self) -> bool:
        return _fits(self.workspace)

    @property
    def shared_with_tests(self) -> list[str]:
        """Files such as examples, of which the tests keep a copy as a helper or as data."""
        hidden = {file.data for file in self.tests.values() if file.data.strip()}
        return [path for path, file in self.workspace.items() if file.data in hidden]

    @cached_property
    def functions(self) -> dict[str, list[Function]]:
        """Has every module that may be changed."""
        return {
            path: functions_in(path, file.data)
            for path, file in self.workspace.items()
            if path.endswith(".py") and file.kind == "file" and self.layout.is_code(path)
        }

    def function_at(self, path: str, line: int) -> Function | None:
        return next((each for each in self.functions.get(path, ()) if line in each.lines), None)

    def full_name(self, function: Function) -> str:
        return f"{self.layout.module_name(function.path)}.{function.name}"


def _slug(name: str) -> str:
    return re.sub(r"\W+", "-", name.lower()).strip("-")[:60] or "repository"


def _without_tests(files: Tree, layout: Layout) -> Tree:
    tests = {files[path].data for path in layout.test_files} - {b""}
    return {p: f for p, f in files.items() if p not in layout.hidden and f.data not in tests}


def _as_if_installed(files: Tree, metadata: Metadata) -> Tree:
    """What a build would add, and the code may need in order to know its own version."""
    added = {}
    for *keys, last in _VERSION_FILE_KEYS:
        path = str(table(files, "pyproject.toml", *keys).get(last, ""))
        if path.endswith(".py") and posixpath.join(posixpath.dirname(path), "__init__.py") in files:
            added[path] = File(data=_NO_VERSION)
    code = (file.data for path, file in files.items() if path.endswith(".py"))
    if metadata.name and any(map(_ASKS_FOR_METADATA.search, code)):
        name, version = _slug(metadata.name).replace("-", "_"), metadata.version or "0.0.0"
        text = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        added[f"{name}-{version}.dist-info/METADATA"] = File(data=text.encode())
    return added


def _fits(tree: Tree) -> bool:
    size = sum(len(file.data) for file in tree.values())
    return len(tree) <= MOST_LOOSE_FILES and size <= _MOST_BYTES


def _fitted(files: Tree, layout: Layout) -> Tree:
    """Keeps all that lies in a package, and of the rest what fits, top and small files first."""
    modules = (path for path in files if path.endswith(".py") and layout.is_code(path))
    packages = {layout.from_root(path).partition("/")[0] for path in modules}
    tops = {path: layout.from_root(path).partition("/")[0] for path in files}
    kept = {p: files[p] for p, top in tops.items() if top in packages or top.endswith(".dist-info")}
    if not _fits(kept):
        return files
    room = _MOST_BYTES - sum(len(file.data) for file in kept.values())
    for path in sorted(files.keys() - kept, key=lambda p: (p.count("/"), len(files[p].data), p)):
        if len(kept) < MOST_LOOSE_FILES and len(files[path].data) <= room:
            kept[path] = files[path]
            room -= len(files[path].data)
    return dict(sorted(kept.items()))
