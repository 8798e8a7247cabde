"""The `diff` grader: protected paths and a size limit. It needs no VM."""

import asyncio
from collections.abc import Iterator
from functools import cached_property
from typing import Annotated, Self

from pathspec import GitIgnoreSpec
from pydantic import Field, field_validator, model_validator

from envfarm import Attempt, Check, Grader, Score
from envfarm.diff import changed_files, changed_lines
from envfarm.files import Changes, Tree
from envfarm.task import WORKSPACE

_NAMED_PATHS = 10

_Limit = Annotated[int, Field(ge=0, strict=True)] | None
_Pattern = Annotated[str, Field(min_length=1, max_length=1000)]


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
            parsed = GitIgnoreSpec.from_lines([path]).patterns
            if not any(rule.include for rule in parsed) or ".." in path.split("/"):
                raise ValueError(f"{pattern!r} matches no path in the workspace")
            anchored.append(sign + path)
        return anchored

    @model_validator(mode="after")
    def _has_a_rule(self) -> Self:
        if not self.protected and {self.max_files, self.max_lines, self.max_bytes} == {None}:
            raise ValueError("give `protected`, `max_files`, `max_lines` or `max_bytes`")
        return self

    @cached_property
    def _protected(self) -> GitIgnoreSpec:
        return GitIgnoreSpec.from_lines(self.protected)

    async def grade(self, attempt: Attempt) -> Score:
        rules = self._checks(attempt.task.workspace, attempt.episode.submission)
        checks = await asyncio.to_thread(list, rules)
        broken = [check for check in checks if not check.value]
        reason = "; ".join(check.reason for check in broken or checks)
        return Score(value=not broken, reason=reason, checks=checks)

    def _checks(self, original: Tree, changes: Changes) -> Iterator[Check]:
        files = list(changed_files(original, changes))
        if self.protected:
            # A link may stand where a protected folder would.
            touched = [
                path
                for path, _, new in files
                if self._protected.match_file(path)
                or (new and new.kind == "symlink" and self._protected.match_file(f"{path}/-"))
            ]
            names = ", ".join(map(ascii, touched[:_NAMED_PATHS]))
            reason = f"changed protected {names}" if touched else "no protected path changed"
            yield Check(name="protected", value=not touched, reason=reason)
        sides = [(old, new) for path, old, new in files if ".git" not in path.split("/")]
        if self.max_files is not None:
            yield _within("files", len(sides), self.max_files)
        if self.max_lines is not None:
            yield _within("lines", sum(changed_lines(*pair) for pair in sides), self.max_lines)
        if self.max_bytes is not None:
            yield _within("bytes", sum(len(new.data) for _, new in sides if new), self.max_bytes)


def _within(unit: str, count: int, limit: int) -> Check:
    reason = f"{unit}: {count}, {'within' if count <= limit else 'over'} the limit of {limit}"
    return Check(name=f"max_{unit}", value=count <= limit, reason=reason)
