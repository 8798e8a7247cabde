"""`run_group`: who gets the blame, and what may not change a reward."""

import asyncio
import math
import os
import signal

import pytest

from envfarm import Farm
from envfarm.config import RunConfig
from envfarm.controller.activity import Activity
from envfarm.controller.decisions import episode_seed
from envfarm.controller.group import GroupRequest, GroupRunner
from envfarm.episode import Group, Status, Stop
from envfarm.farm import trees
from envfarm.farm.vm import VM
from envfarm.files import File
from envfarm.policy.oracle import OraclePolicy
from envfarm.policy.scripted import Playback
from leaks import vmms
from plugins_for_tests import LosesItsVm
from support import ADD_CASES, FIXED, Plays, add_task, plugin, run_episode, run_group, shell, write

pytestmark = pytest.mark.vm

FIX = write("calc.py", FIXED)


class VmmKiller(Plays):
    """Ends the episode's VMM from outside in its first `times` conversations."""

    def __init__(self, times):
        super().__init__([FIX])
        self.times = times

    def converse(self, prompt):
        if self.conversations < self.times:
            vmms()[0].kill()
        return super().converse(prompt)


async def test_a_group_is_scored_and_survives_serialisation(farm):
    group = await run_group(farm, add_task(), Plays([FIX], []), size=2)
    assert sorted(episode.reward for episode in group.episodes) == [0, 1]
    assert Group.model_validate_json(group.model_dump_json()) == group


async def test_a_truncated_episode_is_still_graded(farm):
    episode = await run_episode(farm, add_task(), FIX, limits={"turns": 1})
    assert (episode.status, episode.stop, episode.reward) == (Status.TRUNCATED, Stop.TURN_LIMIT, 1)


async def test_only_workspace_files_reach_the_grader(farm):
    outside = [write("/tmp/real.py", FIXED), shell("ln -sf /tmp/real.py calc.py")]
    episode = await run_episode(farm, add_task(), *outside)
    assert (episode.status, episode.reward) == (Status.FINISHED, 0)


async def test_a_policy_cannot_escape_grading_by_ending_its_machine(farm):
    episode = await run_episode(farm, add_task(), FIX, shell("echo c >/proc/sysrq-trigger"))
    assert (episode.stop, episode.reward, episode.retries) == (Stop.GUEST_LOST, 0, 0)
    assert "shut down" in episode.turns[-1].tool_calls[0].output


async def test_nor_by_ending_the_grading_machine(farm):
    code = "open('/proc/sysrq-trigger', 'wb', 0).write(b'c')"
    episode = await run_episode(farm, add_task(), write("calc.py", code))
    assert (episode.status, episode.reward) == (Status.FINISHED, 0)
    assert "shut down" in episode.grades[0].score.reason


async def test_nor_by_submitting_too_much(farm, monkeypatch):
    monkeypatch.setattr(trees, "MAX_CHANGED_FILES", 1)
    episode = await run_episode(farm, add_task(), FIX, write("extra", ""))
    assert episode.reward == 0 and "more than 1 files" in episode.forfeit


async def test_a_lost_vm_is_retried_and_then_is_an_error_not_a_zero(farm):
    [recovered] = (await run_group(farm, add_task(), VmmKiller(times=2))).episodes
    assert (recovered.reward, recovered.retries) == (1, 2)
    [lost] = (await run_group(farm, add_task(), VmmKiller(times=3))).episodes
    assert (lost.status, lost.reward, lost.training_reward) == (Status.ERROR, None, None)
    assert "SIGKILL" in lost.error


@pytest.mark.parametrize(("times", "reward"), [(1, 1), (3, None)])
async def test_a_lost_grading_vm_is_retried_on_the_same_submission(farm, times, reward):
    LosesItsVm.calls.clear()
    policy = Plays([])
    group = await run_group(farm, add_task(plugin("LosesItsVm", times=times)), policy)
    assert (group.episodes[0].reward, policy.conversations) == (reward, 1)


async def test_a_grading_vm_that_is_killed_during_the_tests_is_retried(farm, monkeypatch):
    resume, killed = VM.resume, []

    async def resume_and_kill(vm, **options):
        if not killed:
            killed.append(vm.link.machine.pid)
            asyncio.get_running_loop().call_later(0.2, os.kill, *killed, signal.SIGKILL)
        return await resume(vm, **options)

    monkeypatch.setattr(VM, "resume", resume_and_kill)
    slow_fix = write("calc.py", f"import time; time.sleep(3)\n{FIXED}")
    episode = await run_episode(farm, add_task({"type": "pytest"}), slow_fix)
    assert (episode.reward, episode.retries) == (1, 1)


async def test_the_length_penalty_changes_only_the_training_reward(farm):
    train = {"length_penalty": {"per_turn": 0.1, "per_tool_call": 0.0, "k": 1.0}}
    policy = Plays([FIX], [FIX, FIX, FIX])
    group = await run_group(farm, add_task(), policy, size=2, train=train, group_size=2)
    assert [episode.reward for episode in group.episodes] == [1, 1]
    expected = [1 - math.log(1.4), 1 - math.log(1.2)]
    assert sorted(e.training_reward for e in group.episodes) == pytest.approx(expected)


@pytest.mark.parametrize("error", [KeyError, asyncio.CancelledError])
@pytest.mark.parametrize("method", ["reply", "segments"])
async def test_a_policy_that_raises_makes_an_error(farm, monkeypatch, method, error):
    def fail(*_):
        raise error

    monkeypatch.setattr(Playback, method, fail)
    episode = await run_episode(farm, add_task(), errors={"retries": 0})
    assert episode.reward is None and f"the policy raised {error.__name__}" in episode.error


async def test_a_group_grader_sees_all_attempts(farm):
    task = add_task(ADD_CASES, plugin("LongestDiffWins", weight=3))
    group = await run_group(farm, task, Plays([FIX], [FIX, write("more", "text")]), size=2)
    assert sorted(episode.reward for episode in group.episodes) == [0.25, 1]


@pytest.mark.parametrize(("cache", "reused"), [(True, 2), (False, 0)])
async def test_only_equal_submissions_share_a_score_and_only_if_asked(farm, cache, reused):
    task = add_task(ADD_CASES | {"cache": cache})
    episodes = (await run_group(farm, task, Plays([FIX], []), size=4)).episodes
    assert sum(episode.grades[0].cached for episode in episodes) == reused
    assert all(episode.reward == bool(episode.submission) for episode in episodes)


async def test_the_oracle_lays_down_binary_files_links_and_modes(farm):
    solution = {
        "data/blob": File(data=b"\xff\0"),
        "bin/it's run": File(data=b"#!/bin/sh\r\n", mode=0o755),
        "link": File(data=b"data/blob", kind="symlink", mode=0o777),
    }
    group = await run_group(farm, add_task(solution=solution), OraclePolicy("", None))
    assert solution.items() <= group.episodes[0].submission.items()


class Crowd(Plays):
    """Writes the code that belongs to each episode's seed, once `size` episodes hold a VM."""

    def __init__(self, size, codes):
        self.all_open = asyncio.Barrier(size)
        self.codes = {episode_seed(0, f"group-{n:03}"): code for n, code in enumerate(codes)}

    def converse(self, prompt):
        all_open = self.all_open

        class Together(Playback):
            async def reply(self, results):
                await all_open.wait()
                return await super().reply(results)

        return Together([[write("calc.py", self.codes[prompt.seed])]])


@pytest.mark.slow
@pytest.mark.usefixtures("farm")
async def test_rewards_are_the_same_at_concurrency_1_and_50():
    """The deadline is a few times what one grading needs, and far less than the crowd's takes."""
    task = add_task(ADD_CASES | {"timeout": 3})
    codes = [FIXED, FIXED + "sum(range(500_000))", "add = max"] * 16 + [FIXED, "while 1: pass"]
    rewards = {}
    # The budget is nominal: these 50 small VMs really take about 3 GiB.
    async with Farm(memory_mib=16_000) as farm:
        for size in (1, 50):
            group = await run_group(farm, task, Crowd(size, codes), size=50, concurrency=size)
            rewards[size] = [episode.reward for episode in group.episodes]
    assert rewards[1] == rewards[50] == [float(code.startswith(FIXED)) for code in codes]


async def test_each_stage_is_busy_for_as_long_as_the_episode_is_in_it(sandboxes):
    class Ponders(Playback):
        async def reply(self, results):
            await asyncio.sleep(0.2)
            return await super().reply(results)

    policy, activity = Plays([]), Activity()
    policy.converse = lambda prompt: Ponders([[shell("sleep 0.2")]])
    runner = GroupRunner(sandboxes, policy, RunConfig(tasks="-", policy="-"), activity=activity)
    [episode] = (await runner.run_group(GroupRequest(id="g", task=add_task(), size=1))).episodes
    seconds, busy = activity.lap()
    spent = episode.seconds
    assert {stage: share * seconds for stage, share in busy.items()} == pytest.approx(
        {
            "sampler": spent["model"],
            "farm": spent["restore"] + spent["tools"],
            "graders": spent["grading"],
            "trainer": 0,
        },
        abs=0.15,
    )
