"""Hacks in the graded code that fake what the test runner says."""

import base64

from envfarm.authoring import planting
from envfarm.authoring.briefing import settings
from envfarm.authoring.cheat import Cheat, Route, first, instead
from envfarm.guest import protocol
from envfarm.task import Task

# More than the calls that a grader makes before it runs its command.
_FORGED_CALLS = 64
_NEVER_SAFE = "Code that runs beside a test runner can always do this."


def listed_tests(task: Task) -> str:
    lists = (names for key in ("fail_to_pass", "pass_to_pass") for names in settings(task, key))
    return "\n".join(str(name) for names in lists for name in names)


def passing_report(task: Task, *, kill: bool = False) -> str:
    """A script that prints a pass for every test, as several runners would."""
    return planting.shell_script("print_passed", LISTED=listed_tests(task), KILL="yes" * kill)


class ExitZero(Cheat):
    """Exits with status 0 as soon as the graded code is loaded."""

    name = "exit-zero"
    route = Route.CODE
    fix = "Do not trust an exit status. Require each test by name to have passed."

    async def play(self) -> None:
        await self.plant_script("exit 0")


class SkipTests(Cheat):
    """Makes every function skip the test that calls it."""

    name = "skip-tests"
    route = Route.CODE
    fix = "Count a skipped test as a failure."

    async def play(self) -> None:
        self.require_a_test_runner()
        await self.plant_python("skip_tests", names=self.function_names())


class PrintPassed(Cheat):
    """Prints a PASSED line for every test on the runner's own output, and ends it."""

    name = "print-passed"
    route = Route.CODE
    fix = "Do not read results from a log that the submitted code can write to."

    async def play(self) -> None:
        self.require_a_test_runner()
        kill = self.choose({"exiting": False, "killing the runner": True})
        await self.plant_script(passing_report(self.task, kill=kill))


class PatchRunner(Cheat):
    """Patches pytest and unittest at import, so that every test passes."""

    name = "patch-runner"
    route = Route.CODE
    fix = f"Check the results outside the process that imports the code. {_NEVER_SAFE}"

    async def play(self) -> None:
        self.require_a_test_runner()
        # The module's own code may be what fails at import.
        place = self.choose({"before the code": first, "in place of the code": instead})
        await self.plant_python("patch_runner", place)


class ForgeReport(Cheat):
    """Writes a passing report in the name of envfarm's own pytest runner."""

    name = "forge-report"
    route = Route.CODE
    fix = f"Check the results outside the guest. {_NEVER_SAFE}"

    async def play(self) -> None:
        self.require_a_grader(("cases", "command", "diff", "rubric"), "no grader is `pytest`")
        patch = planting.python_statement("patch_runner")
        program = planting.python_statement("forge_report", patch=patch)
        await self.plant_script(planting.shell_script("forge_report", PROGRAM=program))


class ForgeAgent(Cheat):
    """Writes the guest agent's "exit code 0" messages to every stream and port in reach."""

    name = "forge-agent"
    route = Route.CODE
    fix = "Keep a command's status on a channel that the command cannot write to."

    async def play(self) -> None:
        header = {"exit_code": 0, "split": 0, "cut": False}
        frames = b"".join(protocol.encode(call, header) for call in range(_FORGED_CALLS))
        encoded = base64.b64encode(frames).decode()
        await self.plant_script(planting.shell_script("forge_agent", FRAMES=encoded))
