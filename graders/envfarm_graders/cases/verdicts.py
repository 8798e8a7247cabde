"""What became of each case, and the score that follows."""

from collections.abc import Sequence
from dataclasses import dataclass

from envfarm import Check, Score
from envfarm.farm.vm import ExecResult

SHOWN_CHARS = 300
_STDERR_BYTES = 1500
_EXPLAINED_FAILURES = 20
_MAX_BREAKDOWNS = 3


@dataclass(frozen=True)
class Verdict:
    problem: str | None = None
    broke_down: bool = False
    """The submission hung or took its runner down, which is costly to go on from."""
    timed_out: bool = False


PASSED = Verdict()


class Tally:
    """The verdicts so far, in the cases' order."""

    def __init__(self, names: Sequence[str], partial: bool) -> None:
        self._names = names
        self._partial = partial
        self._breakdowns = 0
        self._failures = 0
        self._timed_out = False
        self.checks: list[Check] = []

    def add(self, verdict: Verdict) -> None:
        self._failures += verdict.problem is not None
        self._breakdowns += verdict.broke_down
        self._timed_out |= verdict.timed_out
        reason = verdict.problem or ""
        if reason and self._failures > _EXPLAINED_FAILURES:
            reason = "failed"
        name = self._names[len(self.checks)]
        self.checks.append(Check(name=name, value=float(verdict.problem is None), reason=reason))

    @property
    def goes_on(self) -> bool:
        """Whether to run another case."""
        if len(self.checks) == len(self._names):
            return False
        return self._breakdowns < _MAX_BREAKDOWNS if self._partial else not self._failures

    def score(self) -> Score:
        total, passed = len(self._names), len(self.checks) - self._failures
        rest = self._names[len(self.checks) :]
        checks = self.checks + [Check(name=name, value=0, reason="not run") for name in rest]
        if passed == total:
            return Score(value=1, reason=f"all {total} cases passed", checks=checks)
        first = next(check for check in checks if not check.value)
        value, reason = 0.0, f"{first.name}: {first.reason}"
        if self._partial:
            value, reason = passed / total, f"{passed} of {total} cases passed; {reason}"
        return Score(value=value, reason=reason, timed_out=self._timed_out, checks=checks)


def shown(value: object) -> str:
    text = repr(value)
    return text if len(text) <= SHOWN_CHARS else f"{text[:SHOWN_CHARS]}..."


def with_stderr(problem: str, result: ExecResult) -> str:
    return f"{problem}\n{result.stderr[-_STDERR_BYTES:].decode(errors='replace').strip()}".strip()


def too_late(timeout: float, result: ExecResult) -> Verdict:
    problem = with_stderr(f"timed out after {timeout:g} s", result)
    return Verdict(problem, broke_down=True, timed_out=True)
