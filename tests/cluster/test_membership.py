"""Hosts that come and go, without Ray or VMs."""

import asyncio
from types import SimpleNamespace

import pytest

from cluster.pooling import Session, at_once, for_ever
from envfarm.cluster.calls import ActorLost
from envfarm.cluster.host import Report
from envfarm.cluster.membership import Membership
from envfarm.cluster.readings import Readings
from envfarm.cluster.remote_host import Outfit
from envfarm.cluster.runner import ClusterRunner
from envfarm.config import RunConfig
from envfarm.controller.activity import Activity
from envfarm.controller.group import GroupRequest
from envfarm.episode import Episode, Group, Status
from envfarm.errors import FarmError
from envfarm.farm.farm import Census
from support import add_task


async def test_a_host_that_outlives_a_broken_call_is_replaced(monkeypatch, caplog):
    session, said_at_closing = Session(), []
    dismiss = session.dismiss
    session.dismiss = lambda actor: said_at_closing.append(caplog.text) or dismiss(actor)

    class Host:
        equip = at_once

        async def open(self, *_):
            return "a backend"

        async def report(self):
            return Report(0, Census(0, 0, 0, 0, 0), Activity().totals(), {}, [])

        async def run_group(self, work, pool):
            if self is session.handles[0].actor:
                raise ActorLost("it cannot be reached")
            episode = Episode(id="0", task="add", status=Status.FINISHED, reward=1)
            return Group(id="group", task="add", episodes=[episode])

    monkeypatch.setattr("envfarm.cluster.remote_host.Host", Host)
    session.lost = for_ever
    config = RunConfig(tasks="-", policy="noop", cluster={"address": "local", "outage_seconds": 5})
    outfit, runner = Outfit(config, session), ClusterRunner(config)
    outfit.depot = SimpleNamespace(address=None, send_task=at_once)
    outfit.common = outfit.policy = outfit.models = None
    members = Membership(outfit, runner, Readings(Activity()), lambda backend: None)
    keeping = asyncio.create_task(members.keep())
    try:
        group = await runner.run_group(GroupRequest(id="group", task=add_task(), size=1))
        assert group.episodes[0].reward == 1
        assert [handle.killed.done() for handle in session.handles] == [True, False]
        assert "is out: it cannot be reached" in said_at_closing[0]
    finally:
        keeping.cancel()
        await asyncio.wait([keeping])


async def test_a_node_on_which_ray_starts_no_worker_fails_the_run(monkeypatch):
    monkeypatch.setattr("envfarm.cluster.membership._WORKER_SECONDS", 0.01)
    config = RunConfig(tasks="-", policy="noop", cluster={"address": "127.0.0.1:6379"})
    session = Session()
    session.config, session.check_node = config.cluster, for_ever
    outfit, runner = Outfit(config, session), ClusterRunner(config)
    members = Membership(outfit, runner, Readings(Activity()), lambda backend: None)
    await members.check_nodes()
    keeping = asyncio.create_task(members.keep())
    try:
        with pytest.raises(FarmError, match=r"Ray started no process there .* raylet\.err"):
            await asyncio.wait_for(members.first_host(), 30)
    finally:
        keeping.cancel()
        await asyncio.wait([keeping])
