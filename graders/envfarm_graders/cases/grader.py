"""The grader's keys, and the VMs in which its cases run."""

import re
import shlex
from typing import Self

from pydantic import Field, StrictBool, model_validator

from envfarm import Attempt, Grader, GuestError, Score, Task
from envfarm.farm.trees import put_tree
from envfarm.farm.vm import VM
from envfarm.inputs import suggest
from envfarm.task import TESTS
from envfarm_graders.cases.arguments import check_takes_args
from envfarm_graders.cases.case import (
    Case,
    check_call,
    check_names,
    check_run,
    check_sizes,
    names_of,
)
from envfarm_graders.cases.comparison import Tolerance, Whitespace
from envfarm_graders.cases.functions import Function
from envfarm_graders.cases.programs import Program
from envfarm_graders.cases.verdicts import Tally
from envfarm_graders.layout import own_modules, src, src_is_a_package
from envfarm_graders.runners import needing, standby_command

_FUNCTION = r"\w+(\.\w+)*:\w+(\.\w+)*"
_FILE_AND_NAME = r"(?:/workspace/|/tests/|\./)?(?:src/)?([\w/]+?)(?:/__init__)?\.py::?([\w.]+)"


class Cases(Grader):
    """Scores 1 if a function's results, or a program's output, are right in every case."""

    function: str | None = None
    # Linux passes at most 128 KiB in one argument, and a case's `args` are added to this.
    command: str | None = Field(default=None, max_length=30_000)
    cases: list[Case] = Field(min_length=1, max_length=10_000)
    tolerance: Tolerance | None = None
    whitespace: Whitespace = "exact"
    partial: StrictBool = False
    """Score the share of cases that passed."""
    helpers: list[str] = Field(default_factory=list, max_length=1000)
    """The files of `tests/` that enter the VM. The submission can read them."""

    @model_validator(mode="after")
    def _has_one_target(self) -> Self:
        if (self.function is None) == (self.command is None):
            raise ValueError("give either `function` or `command`")
        if self.function is not None:
            _check_function(self.function)
        if self.command is not None and ("\0" in self.command or not self.command.strip()):
            raise ValueError("`command` should be a shell command")
        if self.function and self.whitespace != "exact":
            raise ValueError("`whitespace` does not apply to a function")
        return self

    @model_validator(mode="after")
    def _cases_suit_their_target(self) -> Self:
        check_case = check_call if self.function else check_run
        for number, case in enumerate(self.cases):
            check_case(case, f"cases[{number}]")
        if self.command and any(case.args for case in self.cases):
            check_takes_args(self.command)
        check_names(self.cases)
        check_sizes(self.cases)
        return self

    def check(self, task: Task) -> None:
        for helper in self.helpers:
            if helper not in task.tests or task.tests[helper].kind != "file":
                files = [path for path, file in task.tests.items() if file.kind == "file"]
                hint = suggest(helper, files) if len(files) <= 20 else ""
                raise ValueError(f"helpers: tests/ has no regular file {helper!r}{hint}")

    async def grade(self, attempt: Attempt) -> Score:
        tally = Tally(names_of(self.cases), self.partial)
        with needing("python3 3.9 or later on its PATH, to call a `function`"):
            await (self._call(attempt, tally) if self.function else self._run(attempt, tally))
        return tally.score()

    async def _call(self, attempt: Attempt, tally: Tally) -> None:
        folders, modules = [TESTS] if self.helpers else [], own_modules(attempt.task)
        function = Function(str(self.function), folders, modules, self.tolerance, self.timeout)
        # One pass, unless partial credit is at stake after a case that took the runner down.
        while tally.goes_on:
            async with attempt.vm(tests=False, standby=standby_command("call_function")) as vm:
                await self._put_helpers(vm, attempt.task)
                verdicts = await function.call(vm, self.cases[len(tally.checks) :])
            for verdict in verdicts:
                tally.add(verdict)

    async def _run(self, attempt: Attempt, tally: Tally) -> None:
        async with attempt.vm(tests=False) as vm:
            prelude = _export_import_path(attempt.task, vm) if self.helpers else ""
            command = prelude + str(self.command)
            program = Program(command, self.whitespace, self.tolerance, self.timeout)
            await self._put_helpers(vm, attempt.task)
            while tally.goes_on:
                tally.add(await program.run(vm, self.cases[len(tally.checks)]))

    async def _put_helpers(self, vm: VM, task: Task) -> None:
        if not self.helpers:
            return
        try:
            await put_tree(vm, TESTS, {path: task.tests[path] for path in self.helpers})
        except OSError as error:
            # The submission went in first, and may have filled the disk.
            raise GuestError(f"the helpers cannot be written: {error}") from None


def _check_function(function: str) -> None:
    if file := re.fullmatch(_FILE_AND_NAME, function):
        right = f"{file[1].replace('/', '.')}:{file[2]}"
        raise ValueError(f"`function` names a module, not a file: write {right!r} for {function!r}")
    if not re.fullmatch(_FUNCTION, function):
        raise ValueError(f"`function` should be like module:name (got {function!r})")


def _export_import_path(task: Task, vm: VM) -> str:
    folders = [TESTS, vm.workspace] if src_is_a_package(task) else [TESTS, vm.workspace, src(vm)]
    return f'export PYTHONPATH={shlex.quote(":".join(folders))}"${{PYTHONPATH:+:$PYTHONPATH}}"; '
