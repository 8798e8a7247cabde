"""Runs a command once for each case, and judges its output and exit code."""

import shlex
from dataclasses import dataclass

from rapidfuzz.distance import Prefix

from envfarm.farm.vm import VM, ExecResult
from envfarm_graders.cases.arguments import split_at_args
from envfarm_graders.cases.case import Case
from envfarm_graders.cases.comparison import Tolerance, Whitespace, same_output, tidy
from envfarm_graders.cases.verdicts import (
    PASSED,
    SHOWN_CHARS,
    Verdict,
    shown,
    too_late,
    with_stderr,
)

# Without a bound, a flood could use up the grader's own time, and turn a 0 into an `error`.
_MAX_COMPARED_BYTES = 8 << 20


@dataclass
class Program:
    """One attempt's program."""

    command: str
    whitespace: Whitespace
    tolerance: Tolerance | None
    timeout: float
    _compared_bytes: int = 0

    def __post_init__(self) -> None:
        self._code, self._rest = split_at_args(self.command)

    async def run(self, vm: VM, case: Case) -> Verdict:
        command = self.command
        if case.args:
            command = f"{self._code} {shlex.join(map(str, case.args))}{self._rest}"
        try:
            result = await vm.exec(command, stdin=case.stdin.encode(), timeout=self.timeout)
        except OSError as error:
            # The submission can use up the guest's memory or processes in an earlier case.
            return Verdict(f"could not start: {error}"[:SHOWN_CHARS], broke_down=True)
        return too_late(self.timeout, result) if result.timed_out else self._judge(case, result)

    def _judge(self, case: Case, result: ExecResult) -> Verdict:
        if result.exit_code != case.exit_code:
            problem = f"exit code {result.exit_code}, expected {case.exit_code}"
            return Verdict(with_stderr(problem, result))
        if not case.message and case.expect is None:
            return PASSED
        self._compared_bytes += len(result.stdout) * (case.expect is not None)
        self._compared_bytes += len(result.stderr) * bool(case.message)
        if self._compared_bytes > _MAX_COMPARED_BYTES:
            return Verdict(f"printed over {_MAX_COMPARED_BYTES >> 20} MiB in all", broke_down=True)
        if case.message.encode() not in result.stderr:
            return Verdict(with_stderr(f"expected {shown(case.message)} on stderr", result))
        return PASSED if case.expect is None else self._judge_output(case, result.stdout)

    def _judge_output(self, case: Case, stdout: bytes) -> Verdict:
        got, expected = stdout.decode(errors="replace"), str(case.expect)
        tolerance = case.tolerance or self.tolerance
        if same_output(got, expected, self.whitespace, tolerance):
            return PASSED
        problem = _mismatch(tidy(got, self.whitespace), tidy(expected, self.whitespace))
        if same_output(got, expected, "any", tolerance):
            problem += "; only the white space differs"
        return Verdict(problem)


def _mismatch(got: str, expected: str) -> str:
    """Skips a long start that the two share, so that the difference is in what is shown."""
    shared = Prefix.similarity(got, expected)
    if shared < SHOWN_CHARS // 2:
        return f"got {shown(got)}, expected {shown(expected)}"
    start = max(got.rfind("\n", 0, shared) + 1, shared - SHOWN_CHARS // 2)
    line = got.count("\n", 0, start) + 1
    return f"in line {line}, got {shown(got[start:])}, expected {shown(expected[start:])}"
