"""reset, step and grade."""

import asyncio
import gc
import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from envfarm import BlockingEnv, Env, FarmError, Grader, InputError, Score, Task
from envfarm.farm import admission
from envfarm.policy.protocol import Call
from leaks import vmms
from plugins_for_tests import Fixed
from support import ADD_CASES, FIXED, add_task, plugin, run_episode, shell, until, wait_for, write

pytestmark = [pytest.mark.vm, pytest.mark.usefixtures("sandboxes")]

PROCESS = {"farm": {"backend": "process"}}
FIX = {"path": "calc.py", "content": FIXED}
SUBMIT = Call("submit")
ENDED = ("Error: not run, because the episode has ended.", True)
NEEDS_THE_FIX = plugin("Fixed", needs="a + b")
MISTAKES = [Call("sell"), Call("read_file"), Call("read_file", {"path": "gone"}), shell("exit 3")]
CASES = {
    "mistakes, then the fix": ({}, {}, [*MISTAKES, write(**FIX), SUBMIT]),
    "a failed gate": (
        {"graders": [plugin("Fixed", needs="a + b", gate=True), plugin("Fixed")]},
        {},
        [SUBMIT],
    ),
    "the turn limit": ({}, {"limits": {"turns": 2}}, [shell("ls"), write(**FIX)]),
    "the time limit": ({"time_limit": 0.3}, {}, [shell("sleep 9")]),
    "a carried disk": (
        {"carry": "disk", "graders": [{"type": "command", "command": "test -e /opt/mark"}]},
        {},
        [shell("touch /opt/mark"), SUBMIT],
    ),
    "a tool set and a prompt": (
        {"graders": [NEEDS_THE_FIX]},
        {"harness": {"tools": ["write_file"], "system_prompt": "Work in {workspace}."}},
        [shell("ls"), write(**FIX), SUBMIT],
    ),
}


@pytest.mark.parametrize("case", CASES)
async def test_the_same_calls_earn_the_same_outputs_and_rewards_as_in_a_run(sandboxes, case):
    fields, settings, calls = CASES[case]
    task = add_task(**fields)
    theirs = await run_episode(sandboxes, task, *calls, **settings)
    async with Env(PROCESS | settings) as env:
        episode = await env.reset(task)
        steps = [await episode.step(call.tool, json.dumps(call.args)) for call in calls]
        result = await episode.grade()
    [context] = theirs.contexts
    assert (episode.system, episode.tools) == (context.system, context.tools)
    assert context.opening == [{"role": "user", "content": episode.instruction}]
    assert [step.output for step in steps] == [turn.tool_calls[0].output for turn in theirs.turns]
    assert [step.done for step in steps] == [False] * (len(calls) - 1) + [True]
    assert (result.reward, result.status, result.stop) == (
        theirs.reward,
        theirs.status,
        theirs.stop,
    )
    assert list(result.scores.values()) == [grade.score for grade in theirs.grades]
    assert result.reward == (case not in ("a failed gate", "the time limit"))


async def test_whatever_a_model_writes_as_a_call_is_answered(env):
    episode = await env.reset(add_task(NEEDS_THE_FIX))
    for name, arguments, complaint in [
        ("shell", '{"command": "ls"', "not valid JSON"),
        ("shell", '{"timeout": NaN}', "not valid JSON"),
        ("shell", "[" * 100_000, "not valid JSON"),
        ("shell", {"command": {"ls"}}, "not valid JSON"),
        ("shell", "[1]", "one JSON object"),
        ("shell", {"command": 1}, "Usage: shell("),
        ("shell", "", "command: required"),
        (None, None, "names no tool"),
        ("\ud800", {}, "unknown tool"),
    ]:
        output, done = await episode.step(name, arguments)
        assert complaint in output and output.startswith("Error: ") and not done
    assert (await episode.grade()).reward == 0


@pytest.mark.parametrize(("calls", "reward"), [([], 0), ([("write_file", FIX)], 1)])
async def test_grading_ends_an_episode_and_scores_it_as_it_stands(env, calls, reward):
    episode = await env.reset(add_task(NEEDS_THE_FIX))
    for call in calls:
        await episode.step(*call)
    Fixed.calls.clear()
    first, late, second = await asyncio.gather(
        episode.grade(), episode.step("write_file", FIX), episode.grade()
    )
    assert (first.reward, first.status, first.stop) == (reward, "truncated", "token_limit")
    assert late == await episode.step("write_file", FIX) == ENDED
    assert first == second == await episode.grade()
    assert len(Fixed.calls) == 1


async def test_calls_made_together_run_in_order_and_none_runs_after_submit(env):
    episode = await env.reset(add_task(NEEDS_THE_FIX))
    calls = [("shell", {"command": "sleep 0.1; echo 1 > n"}), ("shell", {"command": "cat n"})]
    calls += [("submit", None), ("write_file", FIX)]
    steps = await asyncio.gather(*(episode.step(*call) for call in calls))
    assert steps[1].output.startswith("1") and steps[2:] == [("Submitted.", True), ENDED]
    assert vmms() == []
    assert (await episode.grade()).reward == 0


async def test_a_cancelled_step_or_grade_leaves_the_episode_whole(env):
    episode = await env.reset(add_task(plugin("Fixed", needs="late", naps=20)))
    for work in (episode.step("shell", {"command": "sleep 0.2; echo late > n"}), episode.grade()):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(work, 0.05)
    assert (await episode.grade()).reward == 1


async def test_a_vm_that_is_killed_from_outside_gives_no_reward():
    async with Env() as env:
        episode = await env.reset(add_task(NEEDS_THE_FIX))
        await episode.step("write_file", FIX)
        for vmm in vmms():
            vmm.send_signal(signal.SIGKILL)
        assert await episode.step("submit") == ENDED
        result = await episode.grade()
    assert (result.reward, result.status, result.scores) == (None, "error", {})
    assert "SIGKILL" in result.error


async def test_a_grader_that_fails_gives_no_reward(sandboxes):
    async with Env(PROCESS | {"errors": {"retries": 0}}) as env:
        result = await (await env.reset(add_task(plugin("Faulty", fault="raise")))).grade()
    assert result.reward is None and "KeyError" in result.error


async def test_a_start_that_fails_is_tried_again_and_then_raises(monkeypatch):
    async with Env(PROCESS | {"errors": {"retries": 1}}) as env:
        farm, failures = env._stage.farm, 3
        snapshot = farm.snapshot

        async def flaky(task):
            nonlocal failures
            if (failures := failures - 1) >= 0:
                raise FarmError("no room")
            return await snapshot(task)

        monkeypatch.setattr(farm, "snapshot", flaky)
        with pytest.raises(FarmError, match="cannot start an episode of 'add': no room"):
            await env.reset(add_task())
        assert await (await env.reset(add_task())).step("submit") == ("Submitted.", True)


async def test_a_group_grader_sees_the_group_and_only_once(env):
    task = add_task(plugin("LongestDiffWins"))
    short, long, late = [await env.reset(task) for _ in range(3)]
    await long.step("write_file", FIX)
    with pytest.raises(InputError, match="pass them all to `grade_group`"):
        await short.grade()
    assert [result.reward for result in await env.grade_group([short, long])] == [0, 1]
    assert [result.reward for result in await env.grade_group([long, short])] == [1, 0]
    assert (await short.grade()).reward == 0
    other = await env.reset(add_task(name="other"))
    for group, cause in [
        ([long, late], "compared in another group"),
        ([late, late], "same episode twice"),
        ([late, other], "one task"),
        ([task], "episodes that this Env"),
    ]:
        with pytest.raises(InputError, match=cause):
            await env.grade_group(group)


class AsksAJudge(Grader):
    def required_models(self):
        return ["judge"]

    async def grade(self, attempt):
        reply = await attempt.model("judge").complete([{"role": "user", "content": attempt.diff}])
        return Score(value=float(reply.text))


async def test_graders_get_the_configs_models(env):

    async def answer(request):
        verdict = "0.75" if "a + b" in await request.text() else "0"
        return web.json_response({"choices": [{"message": {"content": verdict}}]})

    task = add_task({"type": f"{__file__}:AsksAJudge"})
    with pytest.raises(InputError, match=r"task 'add': graders\[0\]: needs a model named 'judge'"):
        await env.reset(task)
    app = web.Application()
    app.router.add_post("/v1/chat/completions", answer)
    async with TestServer(app) as server:
        judge = {"spec": "openai:judge", "base_url": str(server.make_url("/v1"))}
        async with Env(PROCESS | {"models": {"judge": judge}}) as judged:
            episode = await judged.reset(task)
            await episode.step("write_file", FIX)
            assert (await episode.grade()).reward == 0.75


async def test_an_abandoned_episode_gives_its_vm_back_and_has_no_reward():
    async with Env(PROCESS | {"limits": {"reply_seconds": 1.0}}) as env:
        forgotten = await env.reset(add_task())
        await until(lambda: not vmms())
        assert await forgotten.step("submit") == ENDED
        assert (await forgotten.grade()).error == "no reply within 1 s"
    async with Env(PROCESS) as env:
        closed = await env.reset(add_task())
        await closed.close()
        assert vmms() == [] and (await closed.grade()).reward is None
        await env.reset(add_task())
        gc.collect()
        await until(lambda: not vmms(), 20)
        left_open = await env.reset(add_task())
    assert vmms() == [] and await left_open.step("submit") == ENDED
    with pytest.raises(FarmError, match="not open"):
        await left_open.grade()


async def test_more_episodes_than_fit_in_memory_hibernate():
    async with Env({"farm": {"memory_mib": 160}}) as env:
        episodes = [await env.reset(add_task(NEEDS_THE_FIX)) for _ in range(3)]
        assert env._stage.farm.census().hibernated
        await episodes[0].step("write_file", FIX)
        assert [result.reward for result in await env.grade_group(episodes)] == [1, 0, 0]


def test_episodes_that_cannot_hibernate_do_not_deadlock_a_caller_that_blocks(monkeypatch):
    monkeypatch.setattr(admission, "SILENCE_SECONDS", 0.1)
    with BlockingEnv({"farm": {"backend": "process", "memory_mib": 160}}) as env:
        episodes = [env.reset(add_task(ADD_CASES)) for _ in range(3)]
        episodes[0].step("write_file", FIX)
        assert episodes[0].grade().reward == 1


def test_a_blocking_episode_outlives_the_thread_that_opened_it():
    threads = set(threading.enumerate())
    with BlockingEnv(PROCESS) as env:
        with ThreadPoolExecutor(2) as pool:
            episodes = list(pool.map(env.reset, [add_task(NEEDS_THE_FIX)] * 2))
        env.reset(add_task())
        assert episodes[1].step("write_file", FIX).done is False
        assert [result.reward for result in env.grade_group(episodes)] == [0, 1]
        wait_for(lambda: not vmms(), 20)
    assert not [thread for thread in set(threading.enumerate()) - threads if not thread.daemon]
    assert "envfarm" not in [thread.name for thread in threading.enumerate()]
    episodes[0].close()
    with pytest.raises(FarmError, match="not open"):
        episodes[0].step("submit")


async def test_bad_input_names_its_key(env, tmp_path):
    (tmp_path / "run.toml").write_text('tasks = "t"\npolicy = "noop"\n[limits]\nturns = 0')
    for config, cause in [
        ({"limit": {}}, "config: limit: unknown key"),
        ({"farm": {"backend": "docker"}}, "unknown backend 'docker'"),
        (tmp_path / "run.toml", "run.toml: limits.turns"),
        ({"harness": {"agent": {"command": "a"}}}, "harness.agent: .* cannot be stepped"),
        (3, "should be a path or a mapping"),
    ]:
        with pytest.raises(InputError, match=cause):
            Env(config)
    with pytest.raises(InputError, match=r"should be an envfarm\.Task \(got str\)"):
        await env.reset("tasks/semver-sort")
    with pytest.raises(InputError, match="task 'add': agent: an agent program"):
        await env.reset(add_task(agent={"command": "a"}))
    with pytest.raises(InputError, match=r"task 't': graders\[0\]\.type"):
        await env.reset(Task(name="t", instruction="Go.", graders=[{"type": "pytset"}]))
