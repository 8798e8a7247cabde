"""Tells a repository's tests from its code, and lays the tests out for a grading VM."""

import json
import posixpath
import re
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from typing import Self

from envfarm.authoring.synthesis.programs import source_of
from envfarm.authoring.synthesis.pytest_config import PytestConfig
from envfarm.files import File, Tree

_TEST_FOLDER = re.compile(r"(unit_?)?tests?|testing|test_?suite|tests?_\w+|\w+_tests")
_TEST_DATA = re.compile(r"test_?data|__snapshots__")
_DEFAULT_PATTERNS = ("test_*.py", "*_test.py")
_USUAL_ROOTS = ("src", "lib", "python")
_ASIDE = re.compile(r"(\..*|docs?|examples?|bench(marks?)?|scripts|tools)/.*")
_BUILD_SCRIPTS = ("setup.py", "noxfile.py", "versioneer.py")
_PYTEST_FILES = {"pytest.ini", ".pytest.ini", "pytest.toml", ".pytest.toml", "__init__.py"}


@dataclass(frozen=True)
class Layout:
    roots: list[str]
    """The folders that modules are imported from, deepest first. The last is the top, ""."""
    test_files: list[str]
    hidden: frozenset[str]

    @classmethod
    def of(cls, files: Tree, config: PytestConfig) -> Self:
        named = [posixpath.normpath(path) for path in config.words("pythonpath")]
        usual = [root for root in _USUAL_ROOTS if f"{root}/__init__.py" not in files]
        roots = _folders(files) & {*named, *usual}
        found = [path for path in files if _is_test_file(path, config, files)]
        homes = {folder for folder in _folders(found) if _is_named(_TEST_FOLDER, folder)}
        homes |= {folder for folder in _folders(files) if _is_named(_TEST_DATA, folder)}
        hidden = {path for path in files if not homes.isdisjoint(_folders([path]))}
        hidden |= {path for path in files if posixpath.basename(path) == "conftest.py"}
        places = {posixpath.normpath(path) for path in config.words("testpaths")}
        placed = [path for path in found if not places.isdisjoint({path, *_folders([path])})]
        run = placed or [path for path in found if not _ASIDE.fullmatch(path)]
        return cls([*sorted(roots, reverse=True), ""], run, frozenset(hidden.union(found)))

    def is_code(self, path: str) -> bool:
        """Part of a package or module, as opposed to the documents and tools round it."""
        return path not in self.hidden and path not in _BUILD_SCRIPTS and not _ASIDE.fullmatch(path)

    def from_root(self, path: str) -> str:
        return next((path[len(r) + 1 :] for r in self.roots if path.startswith(f"{r}/")), path)

    def module_name(self, path: str) -> str:
        stem = self.from_root(path).removesuffix(".py").removesuffix("/__init__")
        return stem.replace("/", ".")

    def tests_tree(self, files: Tree, workspace: Tree, config: PytestConfig) -> Tree:
        tests = {path: files[path] for path in sorted(self.hidden)}
        shared = {"", *self.roots, *_folders(self.roots), *_folders(tests)}
        entries = {*workspace, *_folders(workspace)} - shared - _PYTEST_FILES
        layout = {
            "roots": self.roots,
            "links": sorted(path for path in entries if posixpath.dirname(path) in shared),
            "packages": sorted(path for path in shared if f"{path}/__init__.py" in workspace),
        }
        if "conftest.py" in tests:
            tests[".envfarm/root_conftest.py"] = tests["conftest.py"]
        return tests | {
            ".envfarm/layout.json": File(data=json.dumps(layout, indent=2).encode()),
            "conftest.py": File(data=source_of("overlay").encode()),
            "pytest.ini": File(data=config.to_ini().encode()),
        }


def _is_test_file(path: str, config: PytestConfig, files: Tree) -> bool:
    name = posixpath.basename(path)
    if not name.endswith(".py") or name in ("conftest.py", "__init__.py"):
        return False
    if name in ("test.py", "tests.py"):
        return re.search(rb"def test", files[path].data) is not None
    # A pattern as wide as `*.py` is meant for the test folders alone.
    is_home = any(_is_named(_TEST_FOLDER, folder) for folder in _folders([path]))
    own = [p for p in config.words("python_files") if is_home or not fnmatchcase("module.py", p)]
    return any(PurePosixPath(path).match(p) for p in (*filter(None, own), *_DEFAULT_PATTERNS))


def _is_named(pattern: re.Pattern[str], folder: str) -> bool:
    return pattern.fullmatch(posixpath.basename(folder).lower()) is not None


def _folders(paths: Iterable[str]) -> set[str]:
    return {path[: slash.start()] for path in paths for slash in re.finditer("/", path)}
