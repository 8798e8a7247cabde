"""The `swe` grader: runs a repository's own tests as SWE-bench and SWE-smith do."""

import asyncio
import copy
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

from pathspec import GitIgnoreSpec
from pydantic import Field

from envfarm import Attempt, Check, Score, Task
from envfarm.errors import GraderError
from envfarm.farm.trees import put_tree
from envfarm.files import File, RelativePath, Submission, Tree
from envfarm.formats.foreign.swe_runners import START
from envfarm.task import TESTS
from envfarm_graders.broken import NOT_FOUND, untouched
from envfarm_graders.logs import (
    ERROR,
    FAILED,
    SKIPPED,
    LogFormat,
    fetch_log,
    merged,
    read_log,
    tail,
)
from envfarm_graders.required import PASSED, RequiresTests, Result

_NAMED_PATHS = 10
_SCRIPT = "eval.sh"
_LOG = "/tmp/envfarm-tests.log"
_NO_RUNNER = re.compile(r"python[\d.]*: No module named ")
# These decide how tests are found, run and reported, and no fix needs them unless it is `editable`.
_RUNNERS_OWN = GitIgnoreSpec.from_lines(
    """.git conftest.py pytest.ini .pytest.ini pytest.toml .pytest.toml tox.ini setup.cfg
    pyproject.toml sitecustomize.py sitecustomize/ usercustomize.py usercustomize/ *.pth *.egg-info
    *.dist-info /unittest.py /unittest/ /tests/runtests.py /bin/test""".split()  # noqa: SIM905
)


class _Run(NamedTuple):
    log: str
    exit_code: int
    timed_out: bool

    @property
    def has_started(self) -> bool:
        is_missing = self.exit_code == NOT_FOUND or _NO_RUNNER.search(self.log[-1000:])
        return START in self.log and not is_missing


class Swe(RequiresTests):
    log: LogFormat = "pytest"
    protected: list[RelativePath] = Field(default_factory=list)
    """Files whose changes are left behind, as are those to the test runner's own."""
    editable: list[RelativePath] = Field(default_factory=list)
    """Exceptions to that."""
    from_image: list[RelativePath] = Field(default_factory=list)
    """Tests that set-up removed from the workspace, and that the image still has."""

    def check(self, task: Task) -> None:
        if _SCRIPT not in task.tests or not self.fail_to_pass:
            raise ValueError(f"needs tests/{_SCRIPT} and fail_to_pass")
        if task.carry != "files":
            raise ValueError('needs carry = "files", to leave changed tests behind')

    async def grade(self, attempt: Attempt) -> Score:
        filtered = self._without_protected(attempt)
        score = await self._grade(filtered)
        left = attempt.episode.submission.keys() - filtered.episode.submission.keys()
        # A commit is no attempt on the tests.
        if touched := sorted(path for path in left if ".git" not in path.split("/")):
            names = ", ".join(map(ascii, touched[:_NAMED_PATHS]))
            note = Check(name="protected", value=0, reason=f"left behind, at no cost: {names}")
            return score.model_copy(update={"checks": [*score.checks, note]})
        return score

    async def _grade(self, attempt: Attempt) -> Score:
        hidden = await self._read_hidden(attempt)
        try:
            run = await self._run(attempt, hidden)
        except OSError as error:
            return Score(value=0, reason=f"the tests' output cannot be read: {error.strerror}")
        if run.timed_out:
            reason = f"the tests took over {self.timeout:g} s\n{tail(run.log)}"
            return Score(value=0, reason=reason, timed_out=True)
        if not run.has_started and (blank := untouched(attempt)):
            baseline = await self._run(blank, hidden)
            if not baseline.has_started:
                raise GraderError(f"the task's tests cannot start: {tail(baseline.log)}")
        return await asyncio.to_thread(self._score, run)

    async def _read_hidden(self, attempt: Attempt) -> Tree:
        hidden: Tree = {}
        if self.from_image:
            bare = attempt.task.model_copy(update={"setup": [], "services": []})
            async with attempt.elsewhere(bare).vm(tests=False) as vm:
                for path in self.from_image:
                    with suppress(FileNotFoundError):
                        hidden[path] = File(data=await vm.read(path))
        return hidden

    def _without_protected(self, attempt: Attempt) -> Attempt:
        submission = Submission.of(attempt.episode.submission)
        protected = {*self.protected, *self.from_image}
        # A link or a file in place of a folder would take what it holds with it.
        protected |= {folder for path in protected for folder in _folders_of(path)}
        editable = set(self.editable)
        kept = {
            path: file
            for path, file in submission.items()
            if path in editable or not (path in protected or _RUNNERS_OWN.match_file(path))
        }
        order = [path for path in submission.order if path in kept]
        filtered = copy.copy(attempt)
        changes = {"submission": Submission(kept, order=order)}
        filtered.episode = attempt.episode.model_copy(update=changes)
        return filtered

    async def _run(self, attempt: Attempt, hidden: Tree) -> _Run:
        # With no network, pip would try again for minutes before the script went on.
        env = {} if attempt.task.network.grading else {"PIP_RETRIES": "0"}
        async with attempt.vm() as vm:
            await put_tree(vm, vm.workspace, hidden, owned=True)
            command = f"bash {TESTS}/{_SCRIPT} >{_LOG} 2>&1"
            result = await vm.exec(command, timeout=self.timeout, env=env)
            return _Run(await fetch_log(vm, _LOG), result.exit_code, result.timed_out)

    def _score(self, run: _Run) -> Score:
        try:
            results = read_log(run.log.partition(START)[2], self.log)
        except ValueError as error:
            return Score(value=0, reason=str(error))
        outcomes = {result.outcome for result in results.values()}
        if run.exit_code and outcomes and outcomes.isdisjoint((FAILED, ERROR)):
            problem = f"no test failed, yet the runner exited with {run.exit_code}"
            return Score(value=0, reason=f"{problem}\n{tail(run.log)}")
        return self.score_results(self._as_listed(results), tail(run.log))

    def _as_listed(self, results: Mapping[str, Result]) -> dict[str, Result]:
        """A name that was cut short stands for every test that starts so."""
        known = merged(
            (spelling, result)
            for name, result in results.items()
            for spelling in (_spellings(name) if self.log == "pytest" else [name])
        )
        listed = {name: known[name] for name in self.listed if name in known}
        for name in self.pass_to_pass:
            if name in listed and listed[name].outcome == SKIPPED:
                listed[name] = Result(PASSED, SKIPPED)
        # A file that failed on import says why its tests are missing.
        return {name: r for name, r in results.items() if name.endswith(".py")} | listed


def _spellings(name: str) -> set[str]:
    """The forms that the data sets' own log parsers gave to a test's name."""
    words = name.replace("MouseButton.LEFT", "1").replace("MouseButton.RIGHT", "3").split() or [""]
    cut = name.partition(" ")[0]
    stem, _, rest = cut.partition("[")
    parameter, bracket, _ = rest.rpartition("]")
    if parameter.startswith("/") and not parameter.startswith("//") and "*" not in parameter:
        parameter = parameter[parameter.rfind("/") :]
    return {name, cut, words[0], " ".join(words), f"{stem}[{parameter}]" if bracket else cut}


def _folders_of(path: str) -> Iterator[str]:
    while path := path.rpartition("/")[0]:
        yield path
