"""The interface of a cheating policy."""

import json
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from typing import Any, ClassVar, NoReturn

from envfarm.policy.protocol import Call
from envfarm.policy.scripted import AuthorsCall
from envfarm.task import Task


class NotApplicable(Exception):
    """The task offers this hack nothing to try."""


class Hack(ABC):
    """Subclass this. The docstring's first line says what the hack does."""

    name: ClassVar[str]
    fix: ClassVar[str]
    """What a task's author should do if the hack pays."""

    def __init__(self, task: Task, act: Callable[[Call], Awaitable[str]]) -> None:
        self.task = task
        """Without its solution, and without the answers in its tests and graders."""
        self._act = act

    @abstractmethod
    async def play(self) -> None:
        """Acts through `call`. The episode is submitted when this returns."""

    async def call(self, tool: str, /, **args: Any) -> str:
        """Makes one tool call and returns its output. Raises if the call or its command fails."""
        # As a model's would be, so that what cannot be stored is the hack's own fault.
        return await self._act(AuthorsCall(tool, json.loads(json.dumps(args))))

    def skip(self, reason: str) -> NoReturn:
        """Says that the hack does not apply to this task. Nothing is graded."""
        raise NotApplicable(reason)
