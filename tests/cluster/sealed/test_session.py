import asyncio
import os
import signal

import psutil
import pytest

from cluster.actors import Probe
from envfarm.cluster.session import ActorLost, call, connect
from envfarm.config.cluster import ClusterConfig
from envfarm.errors import PolicyError
from leaks import is_alive
from support import until


async def test_a_private_ray_runs_actors_and_leaves_nothing(tmp_path):
    before = set(psutil.pids())
    async with connect(ClusterConfig(address="local", lease_seconds=5)) as session:
        actor = session.spawn(Probe, tmp_path / "released", node=session.home)
        with pytest.raises(PolicyError, match=r"^no$") as caught:
            await call(actor.fail.remote(PolicyError("no")))
        assert type(caught.value) is PolicyError

        waiting = asyncio.create_task(call(actor.wait.remote()))
        await call(actor.until_waiting.remote())
        waiting.cancel()
        await call(actor.until_cancelled.remote())

        # Longer than its lease.
        await call(actor.block.remote(7))
        listening = [c for c in psutil.net_connections() if c.status == psutil.CONN_LISTEN]
        assert {c.laddr.ip.removeprefix("::ffff:") for c in listening} == {"127.0.0.1"}
    assert (tmp_path / "released").exists()
    assert not [p for p in psutil.process_iter() if p.pid not in before and is_alive(p)]


async def test_actors_that_freeze_or_lose_their_node_are_lost_and_end(cluster):
    head, other = cluster.start(), cluster.start({"far": 1})
    async with connect(cluster.config(lease_seconds=5)) as session:
        assert session.home == head.id
        nodes = await session.nodes()
        assert [node.id for node in nodes if node.has({"far": 1})] == [other.id]
        await session.check_node(nodes[0])

        frozen = session.spawn(Probe, node=head.id)
        pid = await call(frozen.pid.remote())
        waiting = asyncio.create_task(call(frozen.wait.remote()))
        await call(frozen.until_waiting.remote())
        os.kill(pid, signal.SIGSTOP)
        assert await session.lost(frozen) == "it has not answered for 5 s"
        with pytest.raises(ActorLost):
            await asyncio.wait_for(waiting, 20)

        orphan = session.spawn(Probe, resources={"far": 1})
        process = psutil.Process(await call(orphan.pid.remote()))
        assert process in other.processes()
        other.kill_ray()
        await session.lost(orphan)
        await until(lambda: not is_alive(process))
