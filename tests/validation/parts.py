"""A task whose episodes start no Python, and a way to validate it."""

from functools import cache

from envfarm import Task
from envfarm.authoring.validation import Validator
from envfarm.authoring.validation.leaks import LeakFinder
from envfarm.config import RunConfig

BROKEN = "echo $(( $1 - $2 )) # adds two numbers\n"
SOLVED = "echo $(( $1 + $2 )) && true 'adds two numbers'\n"
CHECK = 'result=$(sh add.sh 2 3)\necho "got $result"\ntest "$result" = 5\n'
RUN_CHECK = {"type": "command", "command": "sh /tests/check.sh"}
CONFIG = RunConfig.model_validate({"tasks": "-", "policy": "noop", "errors": {"retries": 0}})


def shell_task(*graders, **fields):
    defaults = {
        "name": "add",
        "instruction": "Fix add.sh.",
        "workspace": {"add.sh": BROKEN},
        "solution": {"add.sh": SOLVED},
        "tests": {"check.sh": CHECK},
        "graders": list(graders or [RUN_CHECK]),
    }
    return Task(**defaults | fields)


@cache
def shared_finder(farm):
    """So that the image is listed once for all tests."""
    return LeakFinder(farm)


async def validate(farm, task, models=None, repeats=1, **options):
    validator = Validator(farm, CONFIG, models, repeats=repeats, **options)
    validator.leaks = shared_finder(farm)
    return await validator.check(task)


def kinds(verdict):
    return [fault.kind for fault in verdict.faults]
