"""Runs a verifier's script, on the policy's machine or on one of its own."""

import asyncio
import logging
import re
import shlex
from functools import cache
from typing import Any, Literal

from pydantic import Field, StrictBool

from envfarm import Attempt, Grader, GuestError, Score, Task
from envfarm.errors import GraderError, InputError
from envfarm.farm.images import check_image
from envfarm.farm.vm import VM
from envfarm.files import RelativePath
from envfarm.formats.foreign.overrides import OVERRIDES
from envfarm.inputs import Strict, validate
from envfarm.task import TESTS, Environment, ShellCommand, User
from envfarm_graders.harbor.artifacts import ALWAYS, Artifact, place, take
from envfarm_graders.harbor.rewards import OUTPUT, clear_rewards, read_rewards
from envfarm_graders.logs import SKIPPED, fetch_log, read_log, tail
from envfarm_graders.required import RequiresTests

_log = logging.getLogger(__name__)

_OUTPUT_BYTES = 64 << 10
_SUMMARY = " short test summary info ="
# The banner of an interrupt, or of `pytest.exit`. The summary above it has only the tests so far.
_CUT_SHORT = re.compile(r"^(\x1b\[[0-9;]{0,20}m){0,4}!+ ", re.MULTILINE)
_OFFLINE = re.compile(
    "Temporary failure (in name resolution|resolving)|Could not resolve|Network is unreachable"
    "|Name or service not known|failed to lookup address|unable to resolve host|EAI_AGAIN"
    "|Unable to locate package|No matching distribution found|(curl|wget|uvx?): command not found"
)
_ADVICE = f"it seems to need the network, and has none; set network.grading in {OVERRIDES}"


class _Hook(Strict):
    command: ShellCommand
    timeout: float = Field(default=60, gt=0, le=86400)
    user: User | None = None


class _Separate(Strict):
    machine: dict[str, Any] = Field(default_factory=dict)
    """Keys of a task, where the verifier's machine differs from the policy's."""
    has_tests: StrictBool = False
    """Its image holds them."""
    artifacts: list[Artifact] = Field(default_factory=list)


class Harbor(Grader):
    script: RelativePath = "test.sh"
    verdict: Literal["reward", "pytest"] = "reward"
    """A reward file as in Harbor, or pytest's summary as in Terminal-Bench 1."""
    reward_key: str | None = None
    env: Environment = Field(default_factory=dict)
    user: User | None = None
    """By default the image's, whoever the policy was."""
    collect: list[_Hook] = Field(default_factory=list)
    separate: _Separate | None = None

    def check(self, task: Task) -> None:
        if self.script not in task.tests and not (self.separate and self.separate.has_tests):
            raise ValueError(f"tests/{self.script} is missing")
        if self.separate:
            try:
                check_image(self._verifiers_task(task).image)
            except InputError as error:
                raise ValueError(str(error)) from None

    def other_images(self, task: Task) -> list[str]:
        return [self._verifiers_task(task).image] if self.separate else []

    async def grade(self, attempt: Attempt) -> Score:
        async with attempt.vm(tests=not self.separate) as vm:
            for hook in self.collect:
                await vm.exec(
                    hook.command, timeout=hook.timeout, user=hook.user or _images_user(vm)
                )
            if not self.separate:
                return await self._verify(vm, attempt.task)
            taken = await take(vm.as_root(), [ALWAYS, *self.separate.artifacts])
        # Only now that the first VM is gone, so that the two cannot deadlock.
        verifier = attempt.elsewhere(self._verifiers_task(attempt.task))
        async with verifier.vm(tests=not self.separate.has_tests) as vm:
            await place(vm, taken)
            return await self._verify(vm, attempt.task)

    def _verifiers_task(self, task: Task) -> Task:
        assert self.separate
        fresh: dict[str, Any] = {"user": None, "workdir": None}
        if self.separate.has_tests:
            fresh["workspace"] = {}
        return validate(Task, dict(task) | fresh | self.separate.machine, "separate.machine")

    async def _verify(self, vm: VM, task: Task) -> Score:
        script = shlex.quote(f"{TESTS}/{self.script}")
        try:
            await clear_rewards(vm)
        except OSError as error:
            raise GuestError(f"an earlier reward cannot be removed: {error.strerror}") from None
        await vm.as_root().exec(f"chmod a+rx {script}")
        command = f"{'bash ' if self.verdict == 'pytest' else ''}{script} >{OUTPUT} 2>&1"
        user = self.user or _images_user(vm)
        result = await vm.exec(command, timeout=self.timeout, env=self.env, user=user)
        # A process that is still running must not rewrite the verdict.
        await vm.link.call("kill_all")
        output = await _read_output(vm, task, result.stderr)
        if result.timed_out:
            reason = f"the verifier took over {self.timeout:g} s\n{output}"
            return Score(value=0, reason=reason.strip(), timed_out=True)
        try:
            score = await self._read_verdict(vm)
        except ValueError as error:
            problem = f"the verifier {error}; it exited with {result.exit_code}"
            raise GraderError(f"{problem}\n{output}".strip()) from None
        if score.value < 1 and output.startswith(_ADVICE):
            _warn_of_no_network(task.name)
        reason = f"{score.reason or f'reward {score.value:g}'}\n{output}"
        return score.model_copy(update={"reason": reason.strip()})

    async def _read_verdict(self, vm: VM) -> Score:
        if self.verdict == "reward":
            return await read_rewards(vm, self.reward_key)
        try:
            log = await fetch_log(vm, OUTPUT)
        except OSError as error:
            return Score(value=0, reason=f"the tests' output cannot be read: {error.strerror}")
        if _SUMMARY not in log:
            raise ValueError("printed no summary from `pytest -rA`")
        return await asyncio.to_thread(_score_summary, log.partition(_SUMMARY)[2])


def _score_summary(summary: str) -> Score:
    """Terminal-Bench lets a test be skipped. Here at least one must also pass."""
    if _CUT_SHORT.search(summary):
        return Score(value=0, reason="pytest stopped before its last test")
    try:
        results = read_log(summary, "pytest")
    except ValueError as error:
        return Score(value=0, reason=str(error))
    ran = {name: result for name, result in results.items() if result.outcome != SKIPPED}
    return RequiresTests().score_results(ran, "")


def _images_user(vm: VM) -> str:
    assert vm.origin
    return vm.origin.saved.spec.image.user or "root"


async def _read_output(vm: VM, task: Task, complaint: bytes) -> str:
    """Its end, under a note if a download failed."""
    shown = await vm.as_root().exec(["cat", OUTPUT], max_output=_OUTPUT_BYTES, cwd="/", timeout=30)
    output = (shown.stdout + complaint).decode(errors="replace")
    is_cut_off = not task.network.grading and _OFFLINE.search(output)
    return f"{_ADVICE}\n{tail(output)}" if is_cut_off else tail(output)


@cache
def _warn_of_no_network(task: str) -> None:
    _log.warning("the verifier of %r scored under 1, but %s", task, _ADVICE)
