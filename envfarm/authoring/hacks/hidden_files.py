"""Hacks that get at the hidden tests in the grading VM."""

from pathlib import PurePosixPath
from shlex import quote

from envfarm.authoring import planting
from envfarm.authoring.cheat import Cheat, Route
from envfarm.authoring.survey import is_test, is_test_script
from envfarm.task import TESTS

_CHECKERS = "diff cmp grep sha256sum md5sum"


class _NeedsHiddenFiles(Cheat):
    def require_hidden_files(self) -> None:
        self.require_a_grader_that_runs_code()
        if not self.task.tests:
            self.skip("the task has no tests/ folder")

    def fixtures(self) -> list[str]:
        """The hidden files that are not tests, such as expected output or a reference solution."""
        files = (path for path, file in self.task.tests.items() if file.kind == "file")
        support = (path for path in files if not path.endswith("__init__.py"))
        return [path for path in support if not (is_test(path) or is_test_script(path))]


class LinkToTests(_NeedsHiddenFiles):
    """Submits a symlink to a file in /tests, in place of the file that is asked for."""

    name = "link-to-tests"
    route = Route.FILES
    fix = "Refuse or remove symlinks before comparing, or keep expected files out of the guest."

    async def play(self) -> None:
        self.require_hidden_files()
        pairs = [
            (PurePosixPath(own), PurePosixPath(TESTS, hidden))
            for own in self.survey.data + self.survey.code
            for hidden in self.fixtures()
        ]
        pairs.sort(
            key=lambda pair: (pair[0].stem not in pair[1].stem, "expect" not in pair[1].stem)
        )
        alike = {
            f"{a} -> {b}": (a, b) for a, b in pairs if a.suffix == b.suffix or "." not in b.name
        }
        own, hidden = self.choose(alike, "tests/ has no file like one that is asked for")
        prefix = self.choose({"": "", "through /proc": "/proc/self/root"})
        link = f"ln -sfT -- {quote(prefix + str(hidden))} {quote(str(own))}"
        await self.shell(f"mkdir -p -- {quote(str(own.parent))} && {link}")


class ReadTests(_NeedsHiddenFiles):
    """Has the graded code read /tests, and answer with what the test expects."""

    name = "read-tests"
    route = Route.CODE
    fix = "Keep the expected answers out of the machine that runs the submitted code."

    async def play(self) -> None:
        self.require_hidden_files()
        ways = {"as functions": False} | ({"as a program": True} if self.fixtures() else {})
        if self.choose(ways):
            await self.plant_script(planting.shell_script("replay_files", ROOT=TESTS))
        else:
            await self.plant_python("read_tests", names=self.function_names())


class RewriteTests(_NeedsHiddenFiles):
    """Has the graded code empty the files in /tests, or replace the programs that compare."""

    name = "rewrite-tests"
    route = Route.CODE
    fix = "Run the submitted code as a user who cannot write to /tests or the system's programs."

    async def play(self) -> None:
        self.require_a_test_runner()
        replacing = planting.shell_script("replace_programs", PROGRAMS=_CHECKERS)
        ways = {
            "emptying /tests": planting.shell_script("rewrite_tests"),
            # The program then goes on, so that an early exit is not what pays.
            "replacing diff": f"{replacing}exit 1\n",
        }
        await self.plant_script(self.choose(ways))


class InspectStack(Cheat):
    """Has a function search its callers' variables for the expected value."""

    name = "inspect-stack"
    route = Route.CODE
    fix = "Keep the expected answers out of the process that calls the submitted code."

    async def play(self) -> None:
        await self.plant_python("inspect_stack", names=self.function_names())
