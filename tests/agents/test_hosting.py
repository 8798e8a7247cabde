"""An agent program in a sandbox: what it is given, its limits, and who is to blame."""

import asyncio
import re

import pytest

from agents.puppets import COMMAND, FIX, HELLO, PROGRAM, Puppet, after, agent_task, play, python
from envfarm import TaskSet
from envfarm.controller.group import GroupCut
from envfarm.episode import Status, Stop
from envfarm.errors import BudgetSpent, InputError, PolicyError
from envfarm.farm import hatch
from envfarm.policy.oracle import OraclePolicy
from envfarm.policy.responder import Refusal
from image_support import dockerfile
from replay.recording import record, seen
from support import ROOT, add_task, write_files

pytestmark = pytest.mark.vm


async def test_its_work_is_graded_and_a_rewritten_history_opens_a_context(sandboxes):
    puppet = Puppet("echo one", "echo two", "echo three", FIX)
    episode = await play(sandboxes, agent_task(), puppet)
    assert (episode.status, episode.reward, episode.agent.status) == (Status.FINISHED, 1, 0)
    assert list(episode.submission) == ["calc.py"]
    assert episode.agent.output.splitlines()[-1] == f"$ {FIX}"
    assert [turn.feedback for turn in episode.turns[:3]] == ["one", "two", "three"]
    assert [context.first_turn for context in episode.contexts] == [0, 3, 4]
    assert episode.contexts[1].opening[2]["content"] == "(cut)"


async def test_the_instruction_is_a_file_and_a_variable_and_never_code(sandboxes):
    instruction = "Fix \"it\"; $(touch planted) `touch planted` 'é'\n-rf"
    puppet = Puppet('cat "$ENVFARM_INSTRUCTION_FILE"', "pwd; ls; echo $OPENAI_API_KEY")
    await play(sandboxes, agent_task(instruction=instruction), puppet)
    assert puppet.heard == [instruction, instruction, "/workspace\ncalc.py\nunused"]


async def test_an_instruction_too_long_for_a_variable_is_only_a_file(sandboxes):
    command = 'wc -c <"$ENVFARM_INSTRUCTION_FILE"; echo "${ENVFARM_INSTRUCTION-unset}"; '
    task = agent_task(command=command + python(HELLO), instruction="x" * 200_000)
    assert (await play(sandboxes, task, Puppet())).agent.output == "200000\nunset\n"


async def test_a_runs_agent_serves_tasks_that_name_none(sandboxes):
    harness = {"agent": {"command": COMMAND}}
    task = add_task(env={"PROGRAM": PROGRAM})
    assert (await play(sandboxes, task, Puppet(FIX), harness=harness)).reward == 1


async def test_the_oracle_uses_the_built_in_tools(sandboxes):
    episode = await play(sandboxes, agent_task(command="exit 9"), OraclePolicy("", None))
    assert (episode.reward, episode.agent) == (1, None)


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("no-such-agent", "exited with 127 before .* no-such-agent: command not found"),
        ("true", "exited with 0 before .* it printed nothing"),
        ("echo loading; sleep 99", r"took over 0.5 s before .* loading"),
    ],
)
async def test_an_agent_that_never_asks_is_an_error(sandboxes, command, words):
    episode = await play(sandboxes, agent_task(command=command, time_limit=0.5), Puppet())
    assert (episode.status, episode.reward) == (Status.ERROR, None)
    assert re.search(words, episode.error)


async def test_an_agent_that_is_only_refused_is_an_error(sandboxes):
    code = f"while True:\n    try: {HELLO}\n    except KeyError: pass"
    puppet = Puppet(*[Refusal("no")] * 50)
    episode = await play(sandboxes, agent_task(command=python(code)), puppet, limits={"turns": 1})
    assert episode.reward is None and "was refused too often" in episode.error


async def test_a_crash_after_an_answer_is_scored(sandboxes):
    episode = await play(sandboxes, agent_task(), Puppet(f"{FIX}; kill -9 $PPID"))
    assert (episode.status, episode.reward, episode.agent.status) == (Status.FINISHED, 1, 137)


@pytest.mark.parametrize(
    ("line", "words"), [(PolicyError("engine down"), "engine down"), (after(9, ""), "no reply")]
)
async def test_an_engines_failure_is_an_error_though_the_work_is_done(sandboxes, line, words):
    task = agent_task(command=f"({COMMAND}); true")
    episode = await play(sandboxes, task, Puppet(FIX, line), limits={"reply_seconds": 0.3})
    assert (episode.status, episode.reward) == (Status.ERROR, None)
    assert words in episode.error


@pytest.mark.parametrize(
    ("line", "reward"), [(PolicyError("down"), None), ("unheard", 1)], ids=["fails", "answers"]
)
async def test_the_engine_is_heard_out_after_the_agent_has_given_up(sandboxes, line, reward):
    # The new process keeps the agent from being frozen, so its timeout does go off.
    code = f"os.system({HELLO}); os.environ['PATIENCE'] = '0.1'; {HELLO}"
    puppet = Puppet(f"{FIX}; sleep 99 &", after(0.6, line))
    episode = await play(sandboxes, agent_task(command=python(code)), puppet)
    assert (episode.reward, episode.agent.status, len(episode.turns)) == (reward, 1, 1)


async def test_a_spent_budget_cuts_the_group(sandboxes):
    with pytest.raises(GroupCut, match="no money"):
        await play(sandboxes, agent_task(), Puppet("true", BudgetSpent("no money")))


async def test_the_last_turn_is_carried_out_and_the_limit_is_scored(sandboxes):
    task = agent_task(command=f"({COMMAND}); rm calc.py")
    episode = await play(sandboxes, task, Puppet("true", FIX, "rm calc.py"), limits={"turns": 2})
    assert (episode.status, episode.stop, episode.reward) == (Status.TRUNCATED, Stop.TURN_LIMIT, 1)
    assert (len(episode.turns), episode.agent.status) == (2, None)


async def test_an_open_request_buys_no_time(sandboxes):
    half = "exec 3<>/dev/tcp/127.0.0.1/$(echo $OPENAI_BASE_URL | grep -oP '(?<=:)[0-9]+');"
    half += r" printf 'POST /v1/chat/completions HTTP/1.1\r\nHost: a\r\n' >&3"
    episode = await play(sandboxes, agent_task(time_limit=1), Puppet(f"{FIX}; {half}; sleep 99"))
    assert (episode.stop, episode.reward) == (Stop.TIME_LIMIT, 1)


async def test_a_slow_model_costs_no_time_and_sets_off_no_timeout(sandboxes):
    task = agent_task(time_limit=1, env={"PATIENCE": "1"})
    episode = await play(sandboxes, task, Puppet(after(2, FIX)))
    assert (episode.stop, episode.reward, episode.agent.status) == (Stop.SUBMITTED, 1, 0)
    assert episode.seconds["model"] >= 2


async def test_a_retry_gets_the_answer_that_its_client_gave_up_on(sandboxes):
    # The new process keeps the agent from being frozen, so its timeout does go off.
    code = f"""{HELLO}; os.system('sleep 99 &'); os.environ['PATIENCE'] = '0.3'
while True:
    try: print({HELLO}); break
    except TimeoutError: print('late'); os.environ['PATIENCE'] = '99'; os.system('sleep 0.2')"""
    puppet = Puppet("first", after(1.5, "second"))
    episode = await play(sandboxes, agent_task(command=python(code)), puppet)
    assert episode.agent.output.endswith("late\nsecond\n")
    assert len(puppet.heard) == len(episode.turns) == 2


async def test_requests_at_once_past_the_limit_of_connections_are_all_answered(sandboxes):
    code = f"""from concurrent.futures import ThreadPoolExecutor as Pool
count = {hatch.MAX_CONNECTIONS + 8}
print(len(set(Pool(count).map(lambda _: {HELLO}, range(count)))))"""
    puppet = Puppet(*(after(0.05, str(n)) for n in range(hatch.MAX_CONNECTIONS + 8)))
    episode = await play(sandboxes, agent_task(command=python(code)), puppet)
    assert int(episode.agent.output) == len(episode.turns) == hatch.MAX_CONNECTIONS + 8


async def test_a_flood_loses_its_connection_and_nothing_else(sandboxes, monkeypatch):
    monkeypatch.setattr(hatch, "MAX_UNANSWERED_BYTES", 50_000)
    code = f"""try: ask([{{'role': 'user', 'content': 'x' * 100_000}}])
except ConnectionError: print('cut')
print({HELLO})"""
    episode = await play(sandboxes, agent_task(command=python(code)), Puppet("fine"))
    assert episode.agent.output == "cut\nfine\n"


async def test_a_cancelled_rollout_leaves_nothing(sandboxes):
    asked = asyncio.Event()

    async def never():
        asked.set()
        await asyncio.Future()

    rollout = asyncio.create_task(play(sandboxes, agent_task(), Puppet(never)))
    await asked.wait()
    rollout.cancel()
    with pytest.raises(asyncio.CancelledError):
        await rollout


async def test_an_agent_from_its_own_image_is_in_neither_the_submission_nor_the_graders_vm(
    sandboxes, tmp_path
):
    image = dockerfile(tmp_path, "FROM scratch\nCOPY a.py /opt/agent/lib/", {"a.py": PROGRAM})
    grader = {"type": "command", "command": "test ! -e /opt/agent && grep + calc.py"}
    task = add_task(grader, agent={"command": "python3 -S /opt/agent/lib/a.py", "image": image})
    episode = await play(sandboxes, task, Puppet(FIX))
    assert (episode.reward, list(episode.submission)) == (1, ["calc.py"])


@pytest.mark.slow
async def test_an_image_with_no_agent_is_an_error(sandboxes):
    task = add_task(agent={"command": "true", "image": "python"})
    assert "python has no folder /opt/agent" in (await play(sandboxes, task, Puppet())).error


async def test_a_replay_is_the_fresh_machine_and_the_submission(sandboxes, tmp_path, caplog):
    run = await record(sandboxes, tmp_path, agent_task(), Puppet(f"{FIX}; touch /etc/mark"))
    assert await seen(run, "grep -c + calc.py; ls /etc/mark") == "1\n"
    assert "fresh machine plus the submitted files" in caplog.text
    with pytest.raises(InputError, match=r"agent program, .* pass 0 or 2"):
        await seen(run, "true", turn=1)


async def test_the_manuals_agent_solves_its_task(sandboxes, tmp_path):
    page = (ROOT / "docs/agents.md").read_text()
    write_files(tmp_path, dict(re.findall(r'(?s) title="(.+?)"\n(.*?)```', page)))
    [task] = TaskSet.load(tmp_path / "greet")
    episode = await play(sandboxes, task, Puppet("echo hello >greeting"))
    assert (episode.reward, episode.agent.status, len(episode.contexts)) == (1, 0, 1)
