"""Which tests an attempt must pass, and the score that their results make."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import chain, islice
from typing import Annotated, NamedTuple, Self

from pydantic import Field, StrictBool, model_validator

from envfarm import Check, Grader, Score

PASSED = "passed"
# A flood of results must not use up the grader's own time, and so turn a 0 into an `error`.
MAX_TESTS = 100_000
TOO_MANY_TESTS = f"over {MAX_TESTS} tests were reported"
_MAX_CHECKS = 1000
_NAMED_FAILURES = 10
_REASON_CHARS = 300
_MAX_LEVELS = 64
_SEPARATOR = re.compile("::|/")

_Names = Annotated[list[Annotated[str, Field(min_length=1)]], Field(max_length=MAX_TESTS)]


class Result(NamedTuple):
    outcome: str
    message: str = ""

    def __str__(self) -> str:
        return ": ".join(filter(None, self))[:_REASON_CHARS]


class RequiresTests(Grader):
    """A listed name stands for a test, or for all those in a folder, file, class or function."""

    fail_to_pass: _Names = Field(default_factory=list)
    pass_to_pass: _Names = Field(default_factory=list)
    partial: StrictBool = False
    """Score the share of `fail_to_pass` that passed, as long as all of `pass_to_pass` did."""

    @model_validator(mode="after")
    def _lists_agree(self) -> Self:
        if both := set(self.fail_to_pass) & set(self.pass_to_pass):
            raise ValueError(f"{min(both)!r} is in both fail_to_pass and pass_to_pass")
        if self.partial and self.pass_to_pass and not self.fail_to_pass:
            raise ValueError("partial: credit is for fail_to_pass, which is empty")
        return self

    @property
    def listed(self) -> list[str]:
        return list(dict.fromkeys(self.fail_to_pass + self.pass_to_pass))

    def score_results(self, results: Mapping[str, Result], output: str, veto: str = "") -> Score:
        """`veto` says why a run with no lists earns nothing, whatever its results."""
        if self.listed:
            results, veto = _of_listed(self.listed, results), ""
        failed = [name for name, result in results.items() if result.outcome != PASSED]
        checks = _checks(results, failed)
        lines = [f"{len(results) - len(failed)} of {len(results)} tests passed"]
        if results and not failed and not veto:
            return Score(value=1, reason=lines[0], checks=checks)
        lines += [f"{name[:_REASON_CHARS]}: {results[name]}" for name in failed[:_NAMED_FAILURES]]
        value = self._share(len(results), failed) if self.partial and results and not veto else 0
        reason = "\n".join(filter(None, [*lines, veto, output]))
        return Score(value=value, reason=reason, checks=checks)

    def _share(self, total: int, failed: list[str]) -> float:
        kept = set(self.pass_to_pass)
        if not kept.isdisjoint(failed):
            return 0
        return (total - len(kept) - len(failed)) / (total - len(kept))


def _checks(results: Mapping[str, Result], failed: list[str]) -> list[Check]:
    """In the tests' order. Where there are too many to store, failures have the first claim."""
    passed = (name for name, result in results.items() if result.outcome == PASSED)
    stored = set(islice(chain(failed, passed), _MAX_CHECKS))
    return [
        Check(name=name[:_REASON_CHARS], value=result.outcome == PASSED, reason=str(result))
        for name, result in results.items()
        if name in stored
    ]


def _of_listed(listed: list[str], results: Mapping[str, Result]) -> dict[str, Result]:
    members: dict[str, list[Result]] = defaultdict(list)
    wanted = set(listed)
    depth = min(1 + max(len(_SEPARATOR.findall(name)) for name in listed), _MAX_LEVELS)
    for test, result in results.items():
        for name in wanted.intersection(_names_for(test, depth)):
            members[name].append(result)
    return {name: _worst(members[name]) or _why_missing(name, results) for name in listed}


def _names_for(test: str, depth: int = _MAX_LEVELS) -> Iterator[str]:
    """Each level that holds the test, and then the test. A guest chose it, so depth is bounded."""
    stem, bracket, _ = test.partition("[")
    for separator in islice(_SEPARATOR.finditer(stem), depth):
        yield test[: separator.start()]
    if bracket:
        yield stem
    yield test


def _worst(results: list[Result]) -> Result | None:
    return min(results, key=lambda result: result.outcome == PASSED, default=None)


def _why_missing(name: str, results: Mapping[str, Result]) -> Result:
    """Its file may have failed on import."""
    above = (results[level] for level in _names_for(name) if level in results)
    return next((result for result in above if result.outcome != PASSED), Result("missing"))
