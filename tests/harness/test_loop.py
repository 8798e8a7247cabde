import asyncio

import pytest

from envfarm.config import Limits
from envfarm.episode import Stop
from envfarm.errors import PolicyError
from envfarm.harness.loop import NO_CALL, AgentLoop
from envfarm.policy.protocol import Call, Reply
from support import shell, write

pytestmark = pytest.mark.vm

LOOK = Reply(calls=[Call("list_dir", {"path": "."})])


class Replies:
    """Gives the replies in order, and the last one for ever."""

    def __init__(self, *replies, delay=0):
        self.replies, self.delay, self.heard = replies, delay, []

    async def reply(self, results):
        self.heard.append(list(results))
        await asyncio.sleep(self.delay)
        return self.replies[min(len(self.heard), len(self.replies)) - 1]


async def run(vm, conversation, **limits):
    loop = AgentLoop(conversation, vm, Limits(**limits))
    await loop.run()
    return loop


async def test_mistakes_go_back_to_the_model_and_the_episode_goes_on(vm):
    conversation = Replies(
        Reply(text="Hmm."),
        Reply(calls=[Call("", malformed="not JSON"), Call("submit", {"x": 1})]),
        Reply(calls=[Call("submit"), write("late", "")]),
    )
    loop = await run(vm, conversation)
    assert conversation.heard[:2] == [[], [NO_CALL]]
    assert conversation.heard[2][0] == "Error: not JSON"
    assert loop.stop is Stop.SUBMITTED and len(loop.turns) == 3
    assert (await vm.exec("ls")).stdout == b""


async def test_the_turn_limit_is_50_by_default(vm):
    loop = await run(vm, Replies(LOOK))
    assert (loop.stop, len(loop.turns)) == (Stop.TURN_LIMIT, 50)


async def test_a_full_context_ends_the_episode_after_its_calls(vm):
    loop = await run(vm, Replies(Reply(calls=[write("a", "x")], out_of_tokens=True)))
    assert loop.stop is Stop.TOKEN_LIMIT
    assert await vm.read("a") == b"x"


async def test_the_time_limit_cuts_a_command_short(vm):
    loop = await run(vm, Replies(Reply(calls=[shell("sleep 500")])), seconds=2.0)
    assert (loop.stop, len(loop.turns)) == (Stop.TIME_LIMIT, 1)


async def test_a_slow_engine_never_truncates_but_a_silent_one_is_an_error(vm):
    slow = Replies(LOOK, LOOK, Reply(calls=[Call("submit")]), delay=1)
    assert (await run(vm, slow, seconds=2.0)).stop is Stop.SUBMITTED
    with pytest.raises(PolicyError, match="no reply"):
        await run(vm, Replies(LOOK, delay=500), reply_seconds=0.1)
