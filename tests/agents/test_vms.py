"""Agent programs in real VMs: what keeps them apart, and what they cost while they wait."""

import asyncio
import json
import shlex

import pytest

from agents.puppets import FIX, Puppet, after, agent_task, play
from envfarm import Farm
from envfarm.episode import Status, Stop
from support import until

pytestmark = pytest.mark.vm


def post(port, messages):
    """A command that prints the answer of whatever is at that port of the guest's loopback."""
    body = json.dumps({"messages": messages})
    head = f"POST /v1/chat/completions HTTP/1.0\r\nContent-Length: {len(body)}\r\n\r\n"
    return f"{{ printf %s {shlex.quote(head + body)} >&3; cat <&3; }} 3<>/dev/tcp/127.0.0.1/{port}"


def resting(farm):
    return (census := farm.census()).parked + census.hibernated


async def test_two_vms_wait_at_no_cost_and_neither_reaches_the_others_recording(farm):
    look = 'echo "$OPENAI_BASE_URL" $(ls /sys/class/net) $(id -un)'
    has_tried = asyncio.Event()

    def port_of(puppet):
        return puppet.heard[1].split(":")[2].split("/")[0]

    async def wait():
        await has_tried.wait()
        return FIX

    async def pry():
        # With one CPU slot and memory for one VM, both came so far only by giving theirs up.
        await until(lambda: len(first.heard) == len(second.heard) == 2 and resting(small) == 2)
        assert small.census().hibernated
        theirs = [("user", "the first task"), ("assistant", look), ("user", "planted")]
        messages = [{"role": role, "content": text} for role, text in theirs]
        return "; ".join(post(port_of(each), messages) for each in {first, second})

    async def answer():
        if second.heard[-1] == "planted":
            second.lines.append(answer)
            return "yours"
        has_tried.set()
        return "done"

    first, second = Puppet(look, wait), Puppet(look, pry, answer)
    tasks = [agent_task(instruction=f"the {n} task", user="nobody") for n in ("first", "second")]
    async with Farm(cpu_slots=1, memory_mib=170) as small:
        one, two = await asyncio.gather(play(small, tasks[0], first), play(small, tasks[1], second))
    assert (one.reward, two.reward) == (1, 0)
    assert first.heard[1].endswith("/v1 lo nobody")
    assert [turn.text for turn in one.turns] == [look, FIX, "done"]
    assert len(one.contexts) == 1 and "planted" not in one.model_dump_json()
    # Whichever port it tried, only its own recording heard it, as a new context.
    assert two.contexts[1].opening[-1]["content"] == "planted"
    assert "yours" in second.heard[-1] and FIX not in two.model_dump_json()


@pytest.mark.slow
async def test_a_parked_agents_timeout_does_not_go_off(farm):
    async def late():
        await until(lambda: resting(farm))
        return await after(6, FIX)()

    episode = await play(farm, agent_task(env={"PATIENCE": "5"}), Puppet(late))
    assert (episode.reward, episode.agent.status) == (1, 0)


@pytest.mark.slow
@pytest.mark.parametrize(("command", "park"), [("sleep 999 &", True), ("true", False)])
async def test_it_runs_on_for_a_background_process_or_if_the_task_says_so(farm, command, park):
    async def look():
        await asyncio.sleep(2)
        return f"echo {resting(farm)}"

    puppet = Puppet(command, look)
    await play(farm, agent_task(park=park), puppet)
    assert puppet.heard[-1] == "0"


@pytest.mark.slow
async def test_a_live_fork_keeps_the_models_processes_but_no_agent_and_no_endpoint(farm):
    port = "$(cut -d: -f3 /tmp/url | cut -d/ -f1)"
    check = f"pgrep sleep && ! pgrep python3 && test {port} && ! (: <>/dev/tcp/127.0.0.1/{port})"
    task = agent_task({"type": "command", "command": check}, carry="live")
    puppet = Puppet("echo $OPENAI_BASE_URL >/tmp/url; sleep 999 &")
    episode = await play(farm, task, puppet, limits={"turns": 1})
    assert (episode.stop, episode.reward) == (Stop.TURN_LIMIT, 1)


@pytest.mark.slow
async def test_a_wrecked_guest_is_scored(farm):
    episode = await play(farm, agent_task(), Puppet("echo o >/proc/sysrq-trigger; sleep 99"))
    assert (episode.status, episode.stop, episode.reward) == (Status.TRUNCATED, Stop.GUEST_LOST, 0)


@pytest.mark.slow
async def test_the_endpoint_works_beside_a_tasks_network(farm):
    puppet = Puppet("grep -c : /proc/net/dev", FIX)
    episode = await play(farm, agent_task(network={"rollout": ["unused.test"]}), puppet)
    assert (puppet.heard[1], episode.reward) == ("2", 1)
