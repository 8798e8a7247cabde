"""The `pytest` grader: runs the task's hidden tests against the submitted workspace."""

import json
import re
import zlib
from contextlib import suppress
from fnmatch import fnmatch

from pydantic import BaseModel, field_validator

from envfarm import Attempt, Score, Task
from envfarm.errors import GraderError
from envfarm.farm.vm import ExecResult
from envfarm.task import TESTS
from envfarm_graders.broken import untouched
from envfarm_graders.layout import hidden_helpers, own_modules, src
from envfarm_graders.required import MAX_TESTS, PASSED, TOO_MANY_TESTS, RequiresTests, Result
from envfarm_graders.runners import needing, output_tail, standby_command

_CONFIG_FILES = {"pytest.ini", ".pytest.ini", "pytest.toml", ".pytest.toml", "pyproject.toml"}
_CONFIG_FILES |= {"tox.ini", "setup.cfg"}
_MAX_REPORT_BYTES = 32 << 20
# A result takes six, and its name may hold more. Counting them is far cheaper than parsing.
_MAX_REPORT_QUOTES = 12 * MAX_TESTS
_WHOLE_FOLDER = {"", ".", "tests", TESTS}


class _Report(BaseModel):
    status: int
    results: dict[str, Result]
    collected_all: bool
    broken: str


class Pytest(RequiresTests):
    """Scores 1 if at least one test ran and every required one passed. A skip is no pass."""

    @field_validator("fail_to_pass", "pass_to_pass")
    @classmethod
    def _relative_to_tests(cls, names: list[str]) -> list[str]:
        return [name.strip().removeprefix(f"{TESTS}/").removesuffix("/") for name in names]

    def check(self, task: Task) -> None:
        known = _paths_and_folders(task)
        for key, names in (
            ("fail_to_pass", self.fail_to_pass),
            ("pass_to_pass", self.pass_to_pass),
        ):
            for name in names:
                _check_name(key, name, known)
        # A config file may name test files in its own way.
        patterns = ("test_*.py", "*_test.py", *_CONFIG_FILES)
        if not self.listed and not any(fnmatch(n, p) for n in _file_names(task) for p in patterns):
            raise ValueError("tests/ has no test_*.py file, so every attempt would score 0")

    async def grade(self, attempt: Attempt) -> Score:
        grader = self._with_full_names(attempt.task)
        result = await grader._run(attempt)
        if result.timed_out:
            reason = f"the tests took over {self.timeout:g} s\n{output_tail(result)}"
            return Score(value=0, reason=reason.strip(), timed_out=True)
        try:
            report = _read_report(result)
        except ValueError as error:
            return Score(value=0, reason=f"{error}\n{output_tail(result)}".strip())
        if report.broken and (fault := await grader._fault_of_the_task(attempt)):
            raise GraderError(fault)
        return grader.score_results(report.results, output_tail(result), _veto(report))

    async def _run(self, attempt: Attempt) -> ExecResult:
        task = attempt.task
        request = {
            "modules": own_modules(task),
            "helpers": hidden_helpers(task),
            "listed": self.listed,
        }
        is_plain = not _file_names(task) & {"conftest.py", *_CONFIG_FILES}
        standby = (*standby_command("run_pytest"), TESTS, *["plain"] * is_plain)
        with needing("python3 3.9 or later, with pytest, on its PATH"):
            async with attempt.vm(standby=standby) as vm:
                request["roots"] = [vm.workspace, src(vm)]
                return await vm.resume(stdin=json.dumps(request).encode(), timeout=self.timeout)

    async def _fault_of_the_task(self, attempt: Attempt) -> str:
        """Submitted code can forge a report, so the fault must show without it too."""
        if blank := untouched(attempt):
            result = await self._run(blank)
            with suppress(ValueError):
                return _read_report(result).broken
        return ""

    def _with_full_names(self, task: Task) -> "Pytest":
        if not self.listed:
            return self
        known = _paths_and_folders(task)
        lists = {"fail_to_pass": self.fail_to_pass, "pass_to_pass": self.pass_to_pass}
        update = {key: [_within_tests(n, known) for n in names] for key, names in lists.items()}
        return self.model_copy(update=update)


def _read_report(result: ExecResult) -> _Report:
    try:
        text = zlib.decompressobj().decompress(result.stdout, _MAX_REPORT_BYTES)
        is_flood = text.count(b'"') > _MAX_REPORT_QUOTES
        report = None if is_flood else _Report.model_validate_json(text)
    except (zlib.error, ValueError):
        raise ValueError(f"pytest ended early, with exit code {result.exit_code}") from None
    if report is None or len(report.results) > MAX_TESTS:
        raise ValueError(TOO_MANY_TESTS)
    return report


def _check_name(key: str, name: str, known: set[str]) -> None:
    if _path_of(_within_tests(name, known)) in known:
        return
    if name in _WHOLE_FOLDER:
        raise ValueError(
            f"{key}: name files, folders or tests inside tests/, not the folder itself;"
            " with no lists, every test is required"
        )
    raise ValueError(
        f"{key}: tests/ has no {_path_of(name)!r}; name a test as in test_file.py::test_name"
    )


def _within_tests(name: str, known: set[str]) -> str:
    """pytest prints `tests/test_a.py::test` when it is run from the task's folder."""
    return name if _path_of(name) in known else name.removeprefix("tests/")


def _path_of(name: str) -> str:
    return name.partition("::")[0]


def _paths_and_folders(task: Task) -> set[str]:
    return {path[: end.start()] for path in task.tests for end in re.finditer("/|$", path)}


def _file_names(task: Task) -> set[str]:
    return {path.rpartition("/")[2] for path in task.tests}


def _veto(report: _Report) -> str:
    if not report.collected_all:
        # Otherwise breaking the import of a file that fails would raise the share that passed.
        return "a file was not collected, so the number of tests is unknown"
    if report.status and all(result.outcome == PASSED for result in report.results.values()):
        return f"pytest exited with {report.status}"
    return ""
