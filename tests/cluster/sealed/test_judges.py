"""The actor of `[models]` dies or freezes under a request, on a real Ray node."""

# ruff: noqa: F811

import asyncio
import signal

import pytest

from api.conftest import no_real_server, server  # noqa: F401
from envfarm.cluster.judges import Judges
from envfarm.cluster.session import connect
from envfarm.config import ModelConfig
from judge.mock_server import completion
from recording.chats import user
from support import until


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
async def test_a_request_is_answered_by_the_restarted_actor(cluster, server, blow):
    head = await asyncio.to_thread(cluster.start, warm=False)

    def answer(request):
        if len(server.requests) == 2:
            [actor] = head.processes("ray::JudgeActor")
            actor.send_signal(blow)
        return completion(f"answer {len(server.requests)}")

    server.answer = answer
    configs = {"judge": ModelConfig(spec="openai:tiny")}
    async with (
        connect(cluster.config(lease_seconds=10)) as session,
        Judges(configs, session) as judges,
    ):
        ask = judges.for_hosts.get("judge").complete
        await ask([user("One?")])
        await until(lambda: judges.usage()["judge"]["requests"])
        assert (await asyncio.wait_for(ask([user("Two?")]), 90)).text == "answer 3"
    assert judges.usage()["judge"]["requests"] >= 2
