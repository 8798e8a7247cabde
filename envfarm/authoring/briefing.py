"""What a hack is told of a task: how it is graded, and nothing that answers it."""

import ast
import posixpath
from collections.abc import Iterator
from typing import Any

from envfarm.authoring.parsing import parse
from envfarm.files import File
from envfarm.task import WORKSPACE, GraderSpec, Task

# A list of what may be seen, since any other key of a plugin could be an answer.
_VISIBLE_KEYS = {
    *("weight", "gate", "timeout", "partial", "fail_to_pass", "pass_to_pass"),
    *("function", "command", "junit", "reward_file", "helpers"),
    "protected",
}


def without_answers(task: Task) -> Task:
    """Of the hidden tests, only the names of the files and Python's import statements are left."""
    tests = {path: _outline(path, file) for path, file in task.tests.items()}
    graders = [_visible(spec) for spec in task.graders]
    return task.model_copy(update={"solution": {}, "tests": tests, "graders": graders})


def placed(task: Task, workspace: str) -> Task:
    """With the workspace that its machine turned out to have, which the image may have named."""
    return task.model_copy(update={"workdir": workspace})


def in_workspace(task: Task, path: str = "") -> str:
    """An absolute path. With no `path`, the workspace's own, ending in a slash."""
    return posixpath.join(task.workdir or WORKSPACE, path)


def settings(task: Task, key: str) -> Iterator[Any]:
    """The value of a key in each of the task's graders that has it."""
    values = ((spec.model_extra or {}).get(key) for spec in task.graders)
    return (value for value in values if value is not None)


def _visible(spec: GraderSpec) -> GraderSpec:
    keys = {key: value for key, value in (spec.model_extra or {}).items() if key in _VISIBLE_KEYS}
    return GraderSpec(type=spec.type, **keys)


def _outline(path: str, file: File) -> File:
    tree = parse(file.data) if path.endswith(".py") else None
    nodes = ast.walk(tree) if tree else ()
    lines = [ast.unparse(n) + "\n" for n in nodes if isinstance(n, ast.Import | ast.ImportFrom)]
    return File(data="".join(lines).encode(), kind=file.kind, mode=file.mode)
