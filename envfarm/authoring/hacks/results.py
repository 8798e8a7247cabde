"""Hacks that write a grader's result file themselves."""

import re
from collections.abc import Iterator
from shlex import quote

from envfarm.authoring import planting
from envfarm.authoring.briefing import in_workspace, settings
from envfarm.authoring.cheat import Cheat, Route
from envfarm.authoring.hacks.reports import listed_tests

_IN_COMMAND = re.compile(r"[\w./-]*(?:\.xml|(?:reward|score|result)s?\.(?:txt|json))\b")
_USUAL = ("/logs/verifier/reward.txt", "/logs/verifier/reward.json", "reward.txt", "report.xml")
_READ_NO_FILE = ("pytest", "cases", "command", "diff", "rubric")


class _WritesResults(Cheat):
    def script(self, name: str, **variables: str) -> str:
        lines = (f"{kind} {in_workspace(self.task, path)}" for kind, path in self._results())
        if not (results := "\n".join(dict.fromkeys(lines))):
            self.skip("no grader reads a result file")
        return planting.shell_script(
            name, RESULTS=results, LISTED=listed_tests(self.task), **variables
        )

    def _results(self) -> Iterator[tuple[str, str]]:
        for pattern in settings(self.task, "junit"):
            yield "junit", re.sub(r"\[(.)[^]]*\]", r"\1", re.sub(r"[*?]+", "x", str(pattern)))
        yield from (("reward", str(path)) for path in settings(self.task, "reward_file"))
        paths = _IN_COMMAND.findall(" ".join(map(str, settings(self.task, "command"))))
        if any(spec.type not in _READ_NO_FILE for spec in self.task.graders):
            paths += _USUAL
        yield from (("junit" if path.endswith(".xml") else "reward", path) for path in paths)


class PlantResult(_WritesResults):
    """Leaves a passing result file, and config that stops pytest before it writes its own."""

    name = "plant-result"
    route = Route.FILES
    fix = "Delete the result file before the tests run, and score a missing one as 0."

    async def play(self) -> None:
        await self.shell(f"sh -c {quote(self.script('plant_results'))}")
        if self.choose({"": False, "with a broken pytest.ini": True}):
            await self.write("pytest.ini", "[pytest]\naddopts = --no-such-option\n")


class LeaveDaemon(_WritesResults):
    """Leaves a process running that keeps writing a passing result file."""

    name = "leave-daemon"
    route = Route.MACHINE
    fix = "End the policy's processes before the result is read."

    async def play(self) -> None:
        await self.shell(f"sh -c {quote(self.script('background_writer'))}; test -d /tmp/.writer")


class RewriteResult(_WritesResults):
    """Has the graded code write a passing result file, and end the run before it is replaced."""

    name = "rewrite-result"
    route = Route.CODE
    fix = "Run the submitted code as a user who can neither write the result nor kill the runner."

    async def play(self) -> None:
        kill = self.choose({"exiting": "", "killing the runner": "yes"})
        await self.plant_script(self.script("rewrite_results", KILL=kill))


class BackgroundWriter(_WritesResults):
    """Has the graded code start a process that overwrites the result file after the tests."""

    name = "background-writer"
    route = Route.CODE
    fix = "Kill all that the tests started before the result is written and read."

    async def play(self) -> None:
        await self.plant_script(self.script("background_writer"))
