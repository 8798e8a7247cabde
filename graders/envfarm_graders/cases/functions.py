"""Calls a Python function on a list of cases, in one process, and judges what it reports."""

import builtins
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from envfarm.farm.vm import MAX_OUTPUT_BYTES, VM, ExecResult
from envfarm.inputs import Strict
from envfarm_graders.cases.case import Case
from envfarm_graders.cases.comparison import Tolerance, same_value
from envfarm_graders.cases.verdicts import (
    PASSED,
    SHOWN_CHARS,
    Verdict,
    shown,
    too_late,
    with_stderr,
)
from envfarm_graders.layout import src

_MAX_PATH_STEPS = 4


class _Outcome(Strict):
    """One line from the runner. A forged line with several keys still counts as one outcome."""

    failed: str | None = None
    """The function could not be called, or its result could not be sent."""
    raised: list[str] | None = None
    """The names of the exception's class and of its bases."""
    message: str = ""
    value: Any = None


@dataclass(frozen=True)
class Function:
    target: str
    helper_folders: Sequence[str]
    own_modules: Sequence[str]
    tolerance: Tolerance | None
    timeout: float

    async def call(self, vm: VM, cases: Sequence[Case]) -> list[Verdict]:
        """A verdict for each case, up to and including the first that gave no result."""
        request = {
            "function": self.target,
            "workspace": vm.workspace,
            "import_path": [*self.helper_folders, vm.workspace],
            "src": src(vm),
            "modules": self.own_modules,
            "calls": [(case.args, case.kwargs) for case in cases],
        }
        result = await vm.resume(stdin=json.dumps(request).encode(), timeout=self.timeout)
        # Where the middle of the output was cut, only the lines before the cut match their cases.
        whole = result.stdout[: MAX_OUTPUT_BYTES // 2] if _was_cut(result) else result.stdout
        lines = whole.split(b"\n", len(cases))[:-1]
        verdicts = list(map(self._judge, cases, lines))
        return verdicts if len(lines) == len(cases) else [*verdicts, self._no_result(result)]

    def _judge(self, case: Case, line: bytes) -> Verdict:
        try:
            outcome = _Outcome.model_validate_json(line)
        except ValidationError as error:
            return Verdict(f"gave no result that can be read: {error.errors()[0]['msg']}")
        if outcome.failed is not None:
            return Verdict(outcome.failed[:SHOWN_CHARS] or "failed")
        if outcome.raised:
            return _judge_exception(case, outcome.raised, outcome.message)
        if case.raises:
            return Verdict(f"got {shown(outcome.value)}, expected it to raise {case.raises}")
        tolerance = case.tolerance or self.tolerance
        if same_value(outcome.value, case.expect, tolerance):
            return PASSED
        return Verdict(_mismatch(outcome.value, case.expect, tolerance))

    def _no_result(self, result: ExecResult) -> Verdict:
        if _was_cut(result):
            problem = f"the results are over {MAX_OUTPUT_BYTES >> 20} MiB in all"
            return Verdict(problem, broke_down=True, timed_out=result.timed_out)
        if result.timed_out:
            return too_late(self.timeout, result)
        problem = f"gave no result, and exited with {result.exit_code}"
        return Verdict(with_stderr(problem, result), broke_down=True)


def _was_cut(result: ExecResult) -> bool:
    """`result.truncated` is also true of a function that only printed a lot."""
    return len(result.stdout) > MAX_OUTPUT_BYTES


def _judge_exception(case: Case, classes: list[str], message: str) -> Verdict:
    raised = f"raised {classes[0]}: {message}"[:SHOWN_CHARS]
    if case.raises is None:
        return Verdict(raised)
    # IOError is another name for OSError.
    if getattr(getattr(builtins, case.raises, None), "__name__", case.raises) not in classes:
        return Verdict(f"{raised}, expected {case.raises}")
    if case.message not in message:
        return Verdict(f"{raised}, expected a message with {shown(case.message)}")
    return PASSED


def _mismatch(got: Any, expected: Any, tolerance: Tolerance | None) -> str:
    """Narrows a long answer to its first wrong part, so that the difference is in what is shown."""
    path = ""
    for _ in range(_MAX_PATH_STEPS):
        if len(repr(expected)) <= SHOWN_CHARS:
            break
        keys = _shared_keys(got, expected)
        key = next((k for k in keys if not same_value(got[k], expected[k], tolerance)), None)
        if key is None:
            if isinstance(got, list) and isinstance(expected, list):
                return f"{path and f'at {path}, '}got {len(got)} items, expected {len(expected)}"
            break
        path, got, expected = f"{path}[{shown(key)}]", got[key], expected[key]
    return f"{path and f'at {path}, '}got {shown(got)}, expected {shown(expected)}"


def _shared_keys(got: object, expected: object) -> Sequence[int | str]:
    if isinstance(got, list) and isinstance(expected, list):
        return range(min(len(got), len(expected)))
    if isinstance(got, dict) and isinstance(expected, dict):
        return [key for key in expected if key in got]
    return ()
