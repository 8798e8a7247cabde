"""The `pytest` grader: runs the task's hidden tests against the submitted workspace."""

import json
import re
from fnmatch import fnmatch

from pydantic import BaseModel, ValidationError

from envfarm import Attempt, Grader, Score, Task
from envfarm.task import TESTS, WORKSPACE
from envfarm_graders.runners import output_tail, standby_command

_NAMED_FAILURES = 10
_TOP_LEVEL = re.compile(r"(\w+)(?:/__init__)?\.py")


class _Report(BaseModel):
    status: int
    outcomes: dict[str, str]


class Pytest(Grader):
    """Scores 1 if at least one test ran and every test passed. A skip or an xfail is no pass."""

    def check(self, task: Task) -> None:
        names = [path.rpartition("/")[2] for path in task.tests]
        # A config file may name test files in its own way.
        patterns = ("test_*.py", "*_test.py", "pytest.ini", "pyproject.toml")
        if not any(fnmatch(name, pattern) for name in names for pattern in patterns):
            raise ValueError("tests/ has no test_*.py file, so every attempt would score 0")

    async def grade(self, attempt: Attempt) -> Score:
        request = {"workspace": WORKSPACE, "tests": TESTS, "modules": _own_modules(attempt.task)}
        async with attempt.vm(standby=standby_command("run_pytest")) as vm:
            result = await vm.resume(stdin=json.dumps(request).encode(), timeout=self.timeout)
        if result.timed_out:
            reason = f"the tests took over {self.timeout:g} s\n{output_tail(result)}"
            return Score(value=0, reason=reason.strip(), timed_out=True)
        try:
            report = _Report.model_validate_json(result.stdout)
        except ValidationError:
            reason = f"pytest ended early, with exit code {result.exit_code}"
            return Score(value=0, reason=f"{reason}\n{output_tail(result)}".strip())
        return _score(report, output_tail(result))


def _own_modules(task: Task) -> list[str]:
    """The top-level modules and packages that the task's author wrote or expects."""
    names = (_TOP_LEVEL.fullmatch(path) for path in (*task.workspace, *task.solution))
    return sorted({name[1] for name in names if name} - {"__init__", "__main__"})


def _score(report: _Report, output: str) -> Score:
    failures = [f"{test}: {how}" for test, how in report.outcomes.items() if how != "passed"]
    total = len(report.outcomes)
    tally = f"{total - len(failures)} of {total} tests passed"
    if total and not failures and report.status == 0:
        return Score(value=1, reason=tally)
    named = [failure[:300] for failure in failures[:_NAMED_FAILURES]]
    return Score(value=0, reason="\n".join([tally, *named, output]))
