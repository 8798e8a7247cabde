"""A task as a value: complete, serialisable and free of host paths."""

import hashlib
from typing import Literal

from pydantic import ConfigDict, Field

from envfarm.files import Tree, digest
from envfarm.inputs import Strict

WORKSPACE = "/workspace"
TESTS = "/tests"


class GraderSpec(Strict):
    """One `[[graders]]` table. The grader that `type` names validates the other keys."""

    model_config = ConfigDict(extra="allow")

    type: str = Field(min_length=1)


class TaskSettings(Strict):
    """The keys of `task.toml`."""

    format: Literal[1] = 1
    image: str = "python"
    graders: list[GraderSpec] = Field(min_length=1, max_length=64)
    carry: Literal["files"] = "files"


class Task(TaskSettings):
    """An instruction, the files to start from, and how to grade the result.

    `workspace`, `tests` and `solution` map relative paths to text or bytes.
    """

    name: str = Field(min_length=1, max_length=255)
    instruction: str = Field(min_length=1)
    workspace: Tree = Field(default_factory=dict, repr=False)
    tests: Tree = Field(default_factory=dict, repr=False)
    solution: Tree = Field(default_factory=dict, repr=False)

    @property
    def digest(self) -> str:
        """A hash of all that a policy or a grader works from."""
        settings = self.model_dump(exclude={"name", "workspace", "tests", "solution"})
        content = ascii((settings, digest(self.workspace), digest(self.tests)))
        return hashlib.sha256(content.encode()).hexdigest()
