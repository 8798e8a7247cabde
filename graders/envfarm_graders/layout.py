"""Where a task keeps its Python modules, as far as its own files show."""

import posixpath
import re

from envfarm import Task
from envfarm.farm.vm import VM

_MODULE = re.compile(r"(?:(.*?)/)??(\w+)(?:/__init__)?\.py")
_TOP_LEVEL = re.compile(r"(src/)??(\w+)(?:/__init__)?\.py")
_COLLECTED = re.compile(r"test_.*\.py|.*_test\.py|conftest\.py")
_IMPORTS_SRC = re.compile(rb"^[ \t]*(?:from|import) src\b", re.MULTILINE)


def src(vm: VM) -> str:
    return vm.absolute("src")


def own_modules(task: Task) -> list[str]:
    """The top-level modules and packages that the task's author wrote or expects."""
    paths = (*task.workspace, *task.solution)
    found = [match for match in map(_TOP_LEVEL.fullmatch, paths) if match]
    if any(match[1] for match in found) and src_is_a_package(task):
        found = [match for match in found if not match[1]]
    return sorted({match[2] for match in found} - {"__init__", "__main__"})


def src_is_a_package(task: Task) -> bool:
    """Then `src/logging.py` is `src.logging`, and must not stand in for `logging`."""
    if "src/__init__.py" in task.workspace or "src/__init__.py" in task.solution:
        return True
    sources = (file.data for path, file in task.tests.items() if path.endswith(".py"))
    return any(map(_IMPORTS_SRC.search, sources))


def hidden_helpers(task: Task) -> list[str]:
    """The hidden modules that pytest makes importable by a bare name, tests aside."""
    collected = {path for path in task.tests if _COLLECTED.fullmatch(posixpath.basename(path))}
    on_path = {_import_root(path, task) for path in collected}
    found = (_MODULE.fullmatch(path) for path in task.tests if path not in collected)
    names = {match[2] for match in found if match and (match[1] or "") in on_path}
    return sorted(names - {"__init__", "tests"})


def _import_root(path: str, task: Task) -> str | None:
    """The nearest folder that is no package, unless that lies above `tests/`."""
    while path:
        path = posixpath.dirname(path)
        if posixpath.join(path, "__init__.py") not in task.tests:
            return path
    return None
