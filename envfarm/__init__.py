"""A farm of microVM environments and a reward harness for training coding agents.

The names in `__all__` are the public API. They load on first use, so the CLI starts fast.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from envfarm.authoring.hack import Hack
    from envfarm.env.blocking import BlockingEnv
    from envfarm.env.env import Env
    from envfarm.episode import Check, Hint, Score
    from envfarm.errors import EnvfarmError, FarmError, GuestError, InputError
    from envfarm.farm.farm import Farm
    from envfarm.formats.task_set import TaskSet
    from envfarm.grading.attempt import Attempt
    from envfarm.grading.grader import Grader
    from envfarm.harness.tool import Tool, ToolContext, ToolError
    from envfarm.library.running import run
    from envfarm.task import Task

__all__ = [
    "Attempt",
    "BlockingEnv",
    "Check",
    "Env",
    "EnvfarmError",
    "Farm",
    "FarmError",
    "Grader",
    "GuestError",
    "Hack",
    "Hint",
    "InputError",
    "Score",
    "Task",
    "TaskSet",
    "Tool",
    "ToolContext",
    "ToolError",
    "run",
]

_MODULES = {
    "Attempt": "grading.attempt",
    "BlockingEnv": "env.blocking",
    "Check": "episode",
    "Env": "env.env",
    "EnvfarmError": "errors",
    "Farm": "farm.farm",
    "FarmError": "errors",
    "Grader": "grading.grader",
    "GuestError": "errors",
    "Hack": "authoring.hack",
    "Hint": "episode",
    "InputError": "errors",
    "Score": "episode",
    "Task": "task",
    "TaskSet": "formats.task_set",
    "Tool": "harness.tool",
    "ToolContext": "harness.tool",
    "ToolError": "harness.tool",
    "run": "library.running",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'envfarm' has no attribute {name!r}")
        return getattr(import_module(f"envfarm.{_MODULES[name]}"), name)
