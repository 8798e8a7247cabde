"""What the tests do with the correct code: which pass every time, and what each one runs."""

import re
import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence

from pydantic import BaseModel

from envfarm.authoring.synthesis.functions import Function
from envfarm.authoring.synthesis.lab import Job, Lab, Probe, Trace
from envfarm.authoring.synthesis.project import Project
from envfarm.episode import Episode, Status
from envfarm.errors import EnvfarmError, InputError
from envfarm.farm.farm import Farm
from envfarm.grading.attempt import Attempt
from envfarm.grading.loading import graders_of
from envfarm.task import Task

_TEST_SECONDS = 120
# A grader's checks keep no more of a name.
_LONGEST_NAME = 300
_NO_MODULE = re.compile(r"No module named '([\w.]+)'")


class Test(BaseModel):
    seconds: float
    functions: list[str]
    """Each as `path:line`."""
    explores: bool
    """It was the first to run some line."""


class Baseline(BaseModel):
    loading: Test
    tests: dict[str, Test]
    left_out: int
    missing: list[str]
    """Modules that a test could not import."""
    covered: dict[str, list[int]]
    copies: dict[str, list[str]]

    def runs(self, function: Function) -> bool:
        body = range(function.node.body[0].lineno, function.lines.stop)
        return any(line in body for line in self.covered.get(function.path, ()))

    def required(self, functions: Sequence[Function], most: int) -> list[str]:
        """Those that run the functions come first. Whatever `most` is, no line goes untested."""
        near = set(self._running(functions))
        spread = sorted(self.tests, key=lambda name: (name not in near, zlib.crc32(name.encode())))
        chosen = {*spread[: min(len(near), most)], *(n for n in spread if self.tests[n].explores)}
        chosen.update([name for name in spread if name not in chosen][: max(0, most - len(chosen))])
        return [name for name in self.tests if name in chosen]

    def at_risk(self, functions: Sequence[Function], required: list[str]) -> list[str]:
        """Code that runs on import may show in any test."""
        if not functions or not _keys(functions).isdisjoint(self.loading.functions):
            return required
        near = set(self._running(functions))
        return [name for name in required if name in near]

    def job(self, files: dict[str, bytes], tests: list[str]) -> Job:
        """The time that collecting took stands for the speed of the machine."""
        slack = 2 + min(self.loading.seconds / 2, 10)
        limits = {name: slack + 10 * self.tests[name].seconds for name in tests}
        return Job(10 + 5 * self.loading.seconds, limits, files)

    def _running(self, functions: Sequence[Function]) -> Iterable[str]:
        keys = _keys(functions)
        return (name for name, test in self.tests.items() if not keys.isdisjoint(test.functions))


def _keys(functions: Iterable[Function | None]) -> set[str]:
    return {f"{function.path}:{function.lines.start}" for function in functions if function}


async def measure(project: Project, lab: Lab, farm: Farm, intact: Task) -> Baseline:
    """A test must pass three times: backwards, under the grader, and traced."""
    (first,) = await lab.run([Job(_TEST_SECONDS, reverse=True)])
    steady = await _graded(intact, farm, passed) if (passed := _passed(first)) else []
    limits = dict.fromkeys(steady, _TEST_SECONDS)
    traced = (await lab.run([Job(_TEST_SECONDS, limits, trace=True)]))[0] if steady else Probe()
    if not (names := [name for name in _passed(traced) if name in limits]):
        raise InputError(f"{project.root}: no test passes in the VM; {_why(first)}")
    covered = defaultdict(list)
    for trace in (traced.loading, *traced.tests.values()):
        for path, line in trace.lines:
            covered[path].append(line or 0)
    return Baseline(
        loading=_test(project, traced.loading, first.loading.seconds),
        tests={n: _test(project, traced.tests[n], first.tests[n].seconds) for n in names},
        left_out=len(first.tests) - len(names),
        missing=_missing(first),
        covered={path: sorted(covered[path]) for path in project.functions if path in covered},
        copies=_in_common(project, await lab.copies()),
    )


def _passed(probe: Probe) -> list[str]:
    passed = (name for name, result in probe.tests.items() if result.passed)
    return [name for name in passed if len(name) <= _LONGEST_NAME and name.isprintable()]


async def _graded(intact: Task, farm: Farm, tests: list[str]) -> list[str]:
    spec = intact.graders[0].model_copy(update={"pass_to_pass": tests, "timeout": 3600.0})
    task = intact.model_copy(update={"graders": [spec]})
    episode = Episode(id="baseline", task=task.name, status=Status.FINISHED)
    score = await graders_of(task)[0].grade(Attempt(task, episode, farm))
    failed = {check.name for check in score.checks if not check.value}
    if len(failed) == len(score.checks):
        raise EnvfarmError(f"the tests pass by themselves, but not when graded: {score.reason}")
    return [name for name in tests if name not in failed]


def _test(project: Project, trace: Trace, seconds: float) -> Test:
    functions = sorted(_keys(project.function_at(*call) for call in trace.calls))
    return Test(seconds=round(seconds, 3), functions=functions, explores=bool(trace.lines))


def _in_common(project: Project, copies: dict[str, list[str]]) -> dict[str, list[str]]:
    """A file with none of a module's functions has its name by chance."""
    ours = {path: {each.node.name for each in project.functions[path]} for path in copies}
    return {path: both for path in copies if (both := sorted(ours[path] & set(copies[path])))}


def _missing(probe: Probe) -> list[str]:
    messages = (result.failure.message for result in probe.tests.values() if result.failure)
    return sorted(set(_NO_MODULE.findall("\n".join((probe.output, *messages)))))


def _why(probe: Probe) -> str:
    if missing := _missing(probe):
        return f"it cannot import {', '.join(missing)}; add what it needs with --pip or --image"
    return f"its output ends: {' '.join(probe.output.split())[-600:] or 'nothing'}"
