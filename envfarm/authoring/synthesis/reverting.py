"""Undoes real fixes on today's code, so that their tasks share its image and its tests."""

import ast
from collections.abc import Iterator
from functools import partial

from envfarm.authoring.synthesis import git
from envfarm.authoring.synthesis.candidates import Candidate, Draft, Method, Rejection
from envfarm.authoring.synthesis.functions import Function, functions_in
from envfarm.authoring.synthesis.project import Project

_MOST_FILES = 3


def reverted(project: Project) -> Iterator[Draft]:
    """Newest first, as those are the likeliest to apply."""
    if not git.is_checkout(project.root):
        return
    for commit in git.fix_commits(project.root):
        paths = {old: new for old in commit.paths if (new := _present_path(project, old))}
        if 0 < len(paths) <= _MOST_FILES:
            yield Draft(f"revert:{commit.id}", partial(_without, project, commit, paths))


def _present_path(project: Project, old: str) -> str | None:
    """A module may since have become a package, or have moved into `src`."""
    names = (old, old.removesuffix(".py") + "/__init__.py")
    moved = (f"{root}/{name}" for root in project.layout.roots for name in names)
    return next((path for path in (*names, *moved) if path in project.functions), None)


def _without(project: Project, commit: git.Commit, paths: dict[str, str]) -> Candidate:
    files = {}
    for old, path in paths.items():
        current = project.workspace[path].data
        if (broken := git.undo(project.root, commit.id, old, current)) is None:
            return Candidate(Method.REVERT, {}, rejection=Rejection.CONFLICT)
        if broken != current:
            files[path] = broken
    functions = tuple(f for path, data in files.items() for f in _changed(project, path, data))
    tags, secrets = (f"commit:{commit.id[:12]}",), (commit.id[:7], commit.subject)
    return Candidate(Method.REVERT, files, functions, tags, secrets)


def _changed(project: Project, path: str, source: bytes) -> Iterator[Function]:
    same = {(each.name, ast.dump(each.node)) for each in functions_in(path, source)}
    return (f for f in project.functions[path] if (f.name, ast.dump(f.node)) not in same)
