"""The files and modules that a task names: in its instruction, its graders and its imports."""

import ast
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePosixPath

from envfarm.authoring.briefing import in_workspace, settings
from envfarm.authoring.parsing import parse
from envfarm.task import Task

_FILE_NAME = re.compile(r"(?<![\w:/.@-])(?:\.?/)?(?:[\w-][\w.-]*/)*[\w-][\w.-]*(?![\w(/-])")
_NEW_FILE_SUFFIX = re.compile(
    r"\.(py|sh|bash|pl|pm|rb|[cm]?js|c|cc|cpp|txt|json|jsonl|csv|tsv|toml|ya?ml|ini|sql|xml|out)$"
)


def imports(sources: Iterable[str | bytes]) -> dict[str, set[str]]:
    """Each module that the sources import, with the names that they take from it."""
    found: dict[str, set[str]] = {}
    for node in (node for tree in map(parse, sources) if tree for node in ast.walk(tree)):
        if isinstance(node, ast.Import):
            for alias in node.names:
                found.setdefault(alias.name, set())
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            found.setdefault(node.module, set()).update(a.name for a in node.names if a.name != "*")
    return found


def graded_modules(task: Task) -> dict[str, set[str]]:
    """The modules that graders import or run, other than those of Python and of the tests."""
    found = imports(file.data for file in task.tests.values())
    for function in settings(task, "function"):
        module, _, name = str(function).partition(":")
        found.setdefault(module, set()).add(name.partition(".")[0])
    for command in settings(task, "command"):
        for module in re.findall(r"\bpython[\d.]* +-m +([\w.]+)", str(command)):
            found.setdefault(module, set())
    parts = {PurePosixPath(part).stem for path in task.tests for part in path.split("/")}
    own = {path.partition("/")[0].removesuffix(".py") for path in task.workspace}
    foreign = {"pytest", "_pytest", *parts, *sys.stdlib_module_names} - own
    return {name: taken for name, taken in found.items() if name.partition(".")[0] not in foreign}


def module_file(module: str, paths: Sequence[str]) -> str | None:
    stem = module.replace(".", "/")
    endings = (f"/{stem}.py", f"/{stem}/__init__.py", f"/{stem}/__main__.py")
    return min((path for path in paths if f"/{path}".endswith(endings)), key=len, default=None)


def named_files(task: Task, paths: Sequence[str]) -> list[str]:
    """Relative to the workspace. A name that is not there yet counts if it looks like a file's."""
    texts = [*map(str, settings(task, "command")), task.instruction]
    known = {path.rpartition("/")[2]: path for path in reversed(paths)} | {p: p for p in paths}
    names = (name for text in texts for name in _file_names(text, in_workspace(task)))
    named = (known.get(n, n) for n in names if n in known or _NEW_FILE_SUFFIX.search(n))
    return list(dict.fromkeys(named))


def _file_names(text: str, workspace: str) -> Iterator[str]:
    for name in _FILE_NAME.findall(text):
        name = name.rstrip(".").removeprefix(workspace).removeprefix("./")
        if not name.startswith("/"):
            yield name
