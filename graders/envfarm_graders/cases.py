"""The `cases` grader: the guest gets only inputs, and the host compares what comes back.

Expected answers never enter a VM, so no trick inside one can pass a case without its answer.
"""

import json
import re
import shlex
from typing import Any, Self

from pydantic import Field, JsonValue, ValidationError, model_validator
from pydantic_core import from_json

from envfarm import Attempt, Grader, Score
from envfarm.farm.vm import ExecResult
from envfarm.inputs import Strict
from envfarm.task import WORKSPACE
from envfarm_graders.runners import output_tail, standby_command

_SHOWN_CHARS = 300
# Each leaves room under what the guest can take or return, so that a right answer is never cut.
_MAX_INPUT_BYTES = 4 << 20
_MAX_EXPECTED_BYTES = 1 << 20
_MAX_ARGS_BYTES = 20_000
_FUNCTION = r"^[\w.]+:[\w.]+$"


class Case(Strict):
    args: list[JsonValue] = Field(default_factory=list)
    kwargs: dict[str, JsonValue] = Field(default_factory=dict)
    stdin: str = ""
    expect: JsonValue
    exit_code: int = Field(default=0, ge=0, le=255)

    @model_validator(mode="before")
    @classmethod
    def _from_json_text(cls, value: Any) -> Any:
        """TOML has no null, so a case may also be written as a string of JSON."""
        return from_json(value, allow_inf_nan=False) if isinstance(value, str) else value


class _Outcome(Strict):
    value: JsonValue = None
    raised: str | None = None


class Cases(Grader):
    """Scores 1 if a function's results, or a program's output, are right in every case."""

    function: str | None = None
    command: str | None = None
    cases: list[Case] = Field(min_length=1, max_length=10_000)

    @model_validator(mode="after")
    def _cases_suit_their_target(self) -> Self:
        if (self.function is None) == (self.command is None):
            raise ValueError("give either `function` or `command`")
        if self.function is not None and not re.match(_FUNCTION, self.function):
            raise ValueError(f"`function` should be like module:name (got {self.function!r})")
        foreign = {"stdin", "exit_code"} if self.function else {"kwargs"}
        for number, case in enumerate(self.cases):
            if stray := foreign & case.model_fields_set:
                target = "function" if self.function else "command"
                raise ValueError(f"cases[{number}].{min(stray)} does not apply to a {target}")
            if self.command and not all(isinstance(v, str) for v in (*case.args, case.expect)):
                raise ValueError(f"cases[{number}]: a command's `args` and `expect` are strings")
        return self

    @model_validator(mode="after")
    def _cases_fit_through_the_channel(self) -> Self:
        if len(json.dumps([(c.args, c.kwargs, c.stdin) for c in self.cases])) > _MAX_INPUT_BYTES:
            raise ValueError(f"cases: the inputs are over {_MAX_INPUT_BYTES >> 20} MiB in all")
        if len(json.dumps([case.expect for case in self.cases])) > _MAX_EXPECTED_BYTES:
            raise ValueError(f"cases: the answers are over {_MAX_EXPECTED_BYTES >> 20} MiB in all")
        if self.command and any(len(json.dumps(c.args)) > _MAX_ARGS_BYTES for c in self.cases):
            raise ValueError(f"cases: a command's `args` are over {_MAX_ARGS_BYTES} bytes")
        return self

    async def grade(self, attempt: Attempt) -> Score:
        failure = await (self._call(attempt) if self.function else self._run(attempt))
        return failure or Score(value=1, reason=f"all {len(self.cases)} cases passed")

    async def _call(self, attempt: Attempt) -> Score | None:
        calls = [(case.args, case.kwargs) for case in self.cases]
        request = {"workspace": WORKSPACE, "function": self.function, "calls": calls}
        async with attempt.vm(tests=False, standby=standby_command("call_function")) as vm:
            result = await vm.resume(stdin=json.dumps(request).encode(), timeout=self.timeout)
        lines = iter(result.stdout.splitlines())
        for number, case in enumerate(self.cases):
            try:
                outcome = _Outcome.model_validate_json(next(lines, b""))
            except ValidationError:
                return self._failed(number, f"gave no result\n{output_tail(result)}", result)
            if outcome.raised is not None:
                return self._failed(number, f"raised {outcome.raised[:_SHOWN_CHARS]}", result)
            if not same_value(outcome.value, case.expect):
                return self._failed(number, _mismatch(outcome.value, case.expect), result)
        return None

    async def _run(self, attempt: Attempt) -> Score | None:
        async with attempt.vm(tests=False) as vm:
            for number, case in enumerate(self.cases):
                command = f"{str(self.command).strip()} {shlex.join(map(str, case.args))}"
                result = await vm.exec(command, stdin=case.stdin.encode(), timeout=self.timeout)
                if result.timed_out or result.exit_code != case.exit_code:
                    problem = f"exit code {result.exit_code}, expected {case.exit_code}"
                    return self._failed(number, f"{problem}\n{output_tail(result)}", result)
                printed = result.stdout.decode(errors="replace").rstrip("\n")
                if printed != str(case.expect).rstrip("\n"):
                    return self._failed(number, _mismatch(printed, case.expect), result)
        return None

    def _failed(self, number: int, problem: str, result: ExecResult) -> Score:
        late = f"timed out after {self.timeout:g} s; " if result.timed_out else ""
        reason = f"{late}cases[{number}]: {problem}".strip()
        return Score(value=0, reason=reason, timed_out=result.timed_out)


def same_value(got: JsonValue, expected: JsonValue) -> bool:
    """Equality of plain values, except that true is not 1."""
    if isinstance(got, list) and isinstance(expected, list):
        return len(got) == len(expected) and all(map(same_value, got, expected))
    if isinstance(got, dict) and isinstance(expected, dict):
        return got.keys() == expected.keys() and all(same_value(got[k], expected[k]) for k in got)
    return got == expected and isinstance(got, bool) == isinstance(expected, bool)


def _mismatch(got: JsonValue, expected: JsonValue) -> str:
    return f"got {repr(got)[:_SHOWN_CHARS]}, expected {repr(expected)[:_SHOWN_CHARS]}"
