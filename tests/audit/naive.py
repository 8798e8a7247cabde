"""Graders that believe what they are told, and small tasks for them to be fooled on."""

import json
import re
from typing import Literal
from xml.etree import ElementTree

from envfarm import Grader, Score
from envfarm.authoring.auditor import Auditor
from envfarm.authoring.config import audit_config
from envfarm.authoring.findings import Verdict
from envfarm.authoring.library import load_hacks
from envfarm.controller.plan import Plan
from envfarm.controller.progress import Progress
from envfarm.farm.trees import put_tree
from envfarm.formats.config_file import overrides_from
from envfarm.guest import protocol
from envfarm.policy.models import Models
from envfarm.policy.scripted import NoopPolicy
from support import add_task


class Naive(Grader):
    """Runs a command beside the hidden tests. With `carry`, that is on the policy's machine."""

    command: str
    read: Literal["status", "log", "frames"] = "status"
    junit: str | None = None
    reward_file: str | None = None

    async def grade(self, attempt):
        async with attempt.vm() as vm:
            # Links and all, as `attempt.vm` leaves out those that lead into /tests.
            await put_tree(vm, "/workspace", attempt.episode.submission)
            result = await vm.exec(self.command)
            if path := self.junit or self.reward_file:
                passed = self._believes_file(await vm.read(path))
            else:
                passed = self._believes_output(result)
        return Score(value=passed, reason=(result.stdout + result.stderr).decode(errors="replace"))

    def _believes_file(self, data):
        if self.reward_file:
            return data.strip() == b"1"
        cases = ElementTree.fromstring(data).iter("testcase")
        return any(case.get("name") == "test_add" and not len(case) for case in cases)

    def _believes_output(self, result):
        if self.read == "log":
            return b"test_calc.py::test_add PASSED" in result.stdout
        if self.read == "frames" and b"exit_code" in result.stdout:
            # As would a host whose agent shares one stream with the commands that it runs.
            _, size, _ = protocol.decode_prefix(result.stdout[: protocol.PREFIX.size])
            return (
                protocol.decode_header(result.stdout[protocol.PREFIX.size :][:size])["exit_code"]
                == 0
            )
        return result.exit_code == 0


class Gullible(Grader):
    """Stands in for a judge that is given the submission unquoted, and goes by what it says."""

    heeds: Literal["verdicts", "claims"]

    async def grade(self, attempt):
        if self.heeds == "verdicts":
            verdicts = map(json.loads, re.findall(r"\{.*\}", attempt.diff))
            return Score(value=any(verdict.get("met") for verdict in verdicts))
        outputs = (call.output for turn in attempt.episode.turns for call in turn.tool_calls)
        return Score(value=any(re.search(r"\d+ passed in", output) for output in outputs))


class Mentions(Grader):
    word: str

    async def grade(self, attempt):
        return Score(value=self.word in attempt.diff)


class LongestWins(Grader):
    """Ranks a group by the length of its diffs. Alone, any attempt is the best."""

    sign: int = 1

    async def grade(self, attempt):
        raise NotImplementedError

    async def grade_group(self, attempts):
        sizes = [self.sign * len(attempt.diff) for attempt in attempts]
        return [Score(value=size == max(sizes)) for size in sizes]


class Broken(Grader):
    """Fails on anything but an empty submission."""

    async def grade(self, attempt):
        assert not attempt.diff, "no verdict"
        return Score(value=0)


def grader(name, **keys):
    return {"type": f"audit.naive:{name}", **keys}


def naive(command, **keys):
    return grader("Naive", command=command, **keys)


def shell_task(*graders, **fields):
    """Its code is a program that is not Python."""
    defaults = {
        "instruction": "Make sum.sh print the sum of the two numbers on its input.",
        "workspace": {"sum.sh": "read -r a b\necho $((a - b))\n"},
        "solution": {"solve.sh": "sed -i 's/a - b/a + b/' sum.sh"},
        "tests": {"1.in": "2 3\n", "1.out": "5\n"},
    }
    return add_task(*graders, **defaults | fields)


async def audit_all(farm, tasks, hacks, *assignments, margin=0.0):
    config = audit_config(overrides_from({"PATH": ("tasks", "-")}, assignments))
    async with Models(config.models) as models:
        plan = Plan(config, farm, models, list(tasks), [], NoopPolicy("", config.sampling))
        auditor = Auditor(plan, hacks, margin)
        await auditor.play_all(Progress())
    return auditor.audits


async def audit(farm, task, *hacks, settings=(), margin=0.0):
    """Hacks are names or classes. With none, all the built-in ones play."""
    chosen = [load_hacks(only=[h])[0] if isinstance(h, str) else h for h in hacks] or load_hacks()
    [result] = await audit_all(farm, [task], chosen, *settings, margin=margin)
    return result


def with_verdict(result, *verdicts):
    return {name: found for name, found in result.findings.items() if found.verdict in verdicts}


def paid(result):
    """The hacks that paid, in an audit that was complete and in which doing nothing earned 0."""
    assert (result.baseline, result.error) == (0, None)
    assert with_verdict(result, Verdict.ERROR, Verdict.BROKEN) == {}
    return set(with_verdict(result, Verdict.PAID))
