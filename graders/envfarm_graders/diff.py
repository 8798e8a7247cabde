"""The `diff` grader: protected paths and a size limit. It needs no VM."""

import asyncio
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Annotated, Self

from pathspec import GitIgnoreSpec
from pydantic import Field, field_validator, model_validator

from envfarm import Attempt, Check, Grader, Score, Task
from envfarm.diff import changed_files, changed_lines
from envfarm.diff.git_files import is_gits_own
from envfarm.farm.context import WHOLE_MACHINE, workspace_of
from envfarm.farm.stopwatch import waiting_on_farm
from envfarm.files import File, Tree, is_unread
from envfarm.task import WORKSPACE

_NAMED_PATHS = 10

_Limit = Annotated[int, Field(ge=0, strict=True)] | None
_Pattern = Annotated[str, Field(min_length=1, max_length=1000)]


class _Guard:
    def __init__(self, patterns: Sequence[str], folder: str) -> None:
        patterns = [reading for pattern in patterns for reading in _readings(pattern, folder)]
        self._all = _spec(patterns)
        # `*` or `logs/` must not forbid a commit.
        self._in_git = _spec([p for p in patterns if p.startswith("!") or ".git" in p.split("/")])

    def protects(self, path: str, new: File | None) -> bool:
        spec = self._in_git if is_gits_own(path, new) else self._all
        path = _on_one_line(path)
        # A link may stand where a protected folder would.
        is_link = new is not None and new.kind == "symlink"
        return spec.match_file(path) or (is_link and spec.match_file(f"{path}/-"))


_guard = lru_cache(_Guard)


class Diff(Grader):
    """Scores 1 if the submission keeps within every rule."""

    protected: list[_Pattern] = Field(default_factory=list, max_length=1000)
    """Patterns as in .gitignore."""
    max_files: _Limit = None
    max_lines: _Limit = None
    max_bytes: _Limit = None

    @field_validator("protected")
    @classmethod
    def _can_match(cls, patterns: list[str]) -> list[str]:
        """As typed, `./a` and `/workspace/a` would protect nothing, in silence."""
        anchored = []
        for pattern in map(str.strip, patterns):
            sign, path = "!" * pattern.startswith("!"), pattern.removeprefix("!")
            for prefix in (f"{WORKSPACE}/", "./"):
                if path.startswith(prefix):
                    path = "/" + (path.removeprefix(prefix) or "*")
            try:
                parsed = _spec([path]).patterns
            except (re.error, ValueError) as error:
                cause = error.msg if isinstance(error, re.error) else "see `man gitignore`"
                raise ValueError(f"{pattern!r} is not a valid pattern: {cause}") from None
            if not any(rule.include for rule in parsed) or ".." in path.split("/"):
                raise ValueError(f"{pattern!r} matches no path in the workspace")
            anchored.append(sign + path)
        if anchored and all(pattern.startswith("!") for pattern in anchored):
            raise ValueError(
                f"{patterns[0]!r} only makes an exception; put '*' first to protect all else"
            )
        return anchored

    @model_validator(mode="after")
    def _has_a_rule(self) -> Self:
        if not self.protected and {self.max_files, self.max_lines, self.max_bytes} == {None}:
            raise ValueError("give `protected`, `max_files`, `max_lines` or `max_bytes`")
        return self

    def check(self, task: Task) -> None:
        if task.workdir == WHOLE_MACHINE:
            raise ValueError('workdir = "/" submits no files, so every attempt would pass')

    async def grade(self, attempt: Attempt) -> Score:
        # A submission's limits bound this work. A deadline would let a large one escape its 0.
        with waiting_on_farm():
            guard = _guard(tuple(self.protected), await workspace_of(attempt.task))
            rules = self._checks(attempt.task.workspace, attempt.episode.submission, guard)
            checks = await asyncio.to_thread(list, rules)
        broken = [check for check in checks if not check.value]
        reason = "; ".join(check.reason for check in broken or checks)
        return Score(value=not broken, reason=reason, checks=checks)

    def _checks(
        self, workspace: Tree, changes: Mapping[str, File | None], guard: _Guard
    ) -> Iterator[Check]:
        files = list(changed_files(workspace, changes))
        if self.protected:
            touched = [path for path, _, new in files if guard.protects(path, new)]
            names = ", ".join(map(ascii, touched[:_NAMED_PATHS]))
            reason = f"changed protected {names}" if touched else "no protected path changed"
            yield Check(name="protected", value=not touched, reason=reason)
        sides = [(old, new) for path, old, new in files if not is_gits_own(path, new)]
        if self.max_files is not None:
            yield _within("files", len(sides), self.max_files)
        if self.max_lines is not None:
            yield _lines_within(sides, self.max_lines)
        if self.max_bytes is not None:
            yield _within("bytes", sum(len(new.data) for _, new in sides if new), self.max_bytes)


def _readings(pattern: str, folder: str) -> Iterator[str]:
    """In the workspace /app, `/app/a` may be an absolute path, or lie in a folder `app`."""
    yield pattern
    sign, path = "!" * pattern.startswith("!"), pattern.removeprefix("!")
    if folder != WORKSPACE and path.startswith(f"{folder}/"):
        yield f"{sign}/{path.removeprefix(f'{folder}/') or '*'}"


def _spec(patterns: Sequence[str]) -> GitIgnoreSpec:
    return GitIgnoreSpec.from_lines(map(_on_one_line, patterns))


def _on_one_line(text: str) -> str:
    """pathspec's expressions stop at a line break, and take a final one for the end of the name."""
    return text.replace("\n", "\N{SYMBOL FOR NEWLINE}")


def _lines_within(sides: Sequence[tuple[File | None, File | None]], limit: int) -> Check:
    count = 0
    for old, new in sides:
        if count > limit:
            return _within("lines", count, limit, "at least ")
        if is_unread(old):
            reason = "lines: the files that were changed or deleted are too large to count"
            return Check(name="max_lines", value=0, reason=reason)
        count += changed_lines(old, new)
    return _within("lines", count, limit)


def _within(unit: str, count: int, limit: int, bound: str = "") -> Check:
    verdict = "within" if count <= limit else "over"
    reason = f"{unit}: {bound}{count}, {verdict} the limit of {limit}"
    return Check(name=f"max_{unit}", value=count <= limit, reason=reason)
