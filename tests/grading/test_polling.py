"""A grader that polls is stopped, and one that has much to do is not."""

import asyncio
import copy
from contextlib import asynccontextmanager, suppress
from itertools import count
from types import SimpleNamespace

import pytest

from envfarm import Attempt, Grader, Score
from envfarm.episode import Episode, Status
from envfarm.errors import GraderError
from envfarm.farm.backends.protocol import Capability
from envfarm.farm.context import Context
from envfarm.farm.stopwatch import waiting_on_farm
from envfarm.farm.vm import VM
from envfarm.grading import metering, scoring
from envfarm.testing import grade
from envfarm_graders.cases import Cases
from support import add_task


class FakeLink:
    """Each command takes `seconds` on the VM's clock, and no real time."""

    context = Context()

    def __init__(self, seconds):
        self.seconds, self.busy_seconds, self.commands = seconds, 0.0, 0

    async def run(self, request, stdin, timeout):
        self.commands += 1
        with waiting_on_farm():
            await asyncio.sleep(0)
            self.busy_seconds += min(self.seconds, timeout)
            await asyncio.sleep(0)
        return ({"exit_code": 0, "split": 0, "cut": False}, b""), self.seconds > timeout

    async def call(self, *_, **__):
        with waiting_on_farm():
            await asyncio.sleep(0)
        return {}, b""

    call_as_user = call


class FakeAttempt(Attempt):
    def __init__(self, seconds=0):
        super().__init__(add_task(), Episode(id="e", task="add", status=Status.FINISHED), None)
        self.link = FakeLink(seconds)

    @asynccontextmanager
    async def vm(self, **_):
        yield VM(self.link, SimpleNamespace(memory_mib=512), "fake", Capability(0))


class Polls(Grader):
    """Gives up in the end, so that a missing limit fails a test and does not hang it."""

    what: str = "exec"
    times: int = 2000
    at_once: int = 1

    async def grade(self, attempt):
        async with attempt.vm() as vm:
            for _ in range(self.times):
                await asyncio.gather(*(self._poll(attempt, vm) for _ in range(self.at_once)))
        return Score(value=1)

    async def _poll(self, attempt, vm):
        with suppress(BaseException):
            if self.what == "exec":
                await vm.exec("test -e never")
            if self.what == "read":
                await vm.read("never")
            if self.what == "vm":
                async with attempt.vm():
                    pass
            if self.what == "model":
                await attempt.model("judge").complete([{"role": "user", "content": "Done?"}])


@pytest.mark.parametrize(
    ("what", "seconds", "limit"),
    [
        ("exec", 1, "20 s of commands"),
        ("exec", 0, "1000 commands"),
        ("read", 0, "500 reads and writes"),
        ("vm", 0, "100 VMs"),
    ],
)
async def test_polling_a_vm_is_an_error_that_names_the_grader(monkeypatch, what, seconds, limit):
    monkeypatch.setitem(metering._CALLS, "reads and writes", 500)
    monkeypatch.setattr(scoring, "_LEAST_OWN_SECONDS", 300)
    with pytest.raises(GraderError, match=f"grader polls gave no score within {limit}"):
        await scoring.score_alone("polls", Polls(what=what, timeout=2), FakeAttempt(seconds))


def test_polling_a_model_is_an_error_that_names_the_grader():
    class Asks(Polls):
        async def grade(self, attempt):
            for _ in range(self.times):
                await self._poll(attempt, None)
            return Score(value=1)

    asked = count()
    with pytest.raises(GraderError, match="Asks gave no score within 100 model requests"):
        grade(Asks(what="model"), {}, models={"judge": lambda messages: str(next(asked))})
    assert next(asked) == 100


@pytest.mark.parametrize(
    ("keys", "seconds"),
    [
        ({"times": 10, "timeout": 2}, 120),
        ({"times": 900, "timeout": 2}, 0.5),
        ({"times": 2, "at_once": 100, "timeout": 50}, 2),
    ],
    ids=["each runs long", "each meets a stalled host", "they overlap"],
)
async def test_commands_are_not_overcharged(monkeypatch, keys, seconds):
    monkeypatch.setattr(scoring, "_LEAST_OWN_SECONDS", 300)
    assert (await scoring.score_alone("polls", Polls(**keys), FakeAttempt(seconds))).value == 1


async def test_a_grader_can_ask_for_more():
    class Thorough(Polls):
        def extra_calls(self, attempt):
            return self.times

    assert (await scoring.score_alone("polls", Thorough(), FakeAttempt())).value == 1


async def test_a_copy_of_an_attempt_is_its_own_and_shares_the_limits():
    other = FakeLink(0)

    class Copies(Polls):
        async def grade(self, attempt):
            twin = copy.copy(attempt)
            twin.link = other
            return await super().grade(twin)

    with pytest.raises(GraderError, match="1000 commands"):
        await scoring.score_alone("copies", Copies(), attempt := FakeAttempt())
    assert (attempt.link.commands, other.commands) == (0, 1000)


async def test_a_slow_submission_cannot_run_cases_out_of_its_limits():
    cases = [{"args": [str(number)], "expect": ""} for number in range(1500)]
    attempt = FakeAttempt(seconds=299)
    score = await scoring.score_alone("cases", Cases(command="slow", cases=cases), attempt)
    assert score.value == 1 and attempt.link.commands >= 1500
