import asyncio

import pytest

from envfarm.cluster.links import HostLost, PoolLost
from envfarm.cluster.second_opinion import STRIKES, CheckedHost, Peers
from envfarm.controller.group import GroupRequest
from envfarm.episode import Episode, Group, Status
from envfarm.errors import InputError
from envfarm.runs.packing import pack, rewards_of
from support import add_task

REQUEST = GroupRequest(id="g", task=add_task(), size=2)


class Scripted:
    """`outcome` is the rewards of each group, or what to raise."""

    def __init__(self, name, outcome):
        self.name, self.outcome, self.calls = name, outcome, 0

    async def run_group(self, request, pool):
        self.calls += 1
        if isinstance(self.outcome, Exception):
            raise self.outcome
        statuses = [Status.ERROR if r is None else Status.FINISHED for r in self.outcome]
        episodes = [
            Episode(id=id_, task="add", status=status, reward=reward, error=self.name)
            for id_, status, reward in zip(request.episode_ids, statuses, self.outcome, strict=True)
        ]
        return pack(request.task, Group(id=request.id, task="add", episodes=episodes))


def hosts_with(*outcomes, any_starting=lambda: False):
    peers = Peers(any_starting)
    hosts = [Scripted(f"h{n}", outcome) for n, outcome in enumerate(outcomes)]
    peers.up = {host.name: CheckedHost(host, peers) for host in hosts}
    return peers.up["h0"], hosts, peers


async def rewards(host):
    return list(rewards_of(await host.run_group(REQUEST, None)))


@pytest.mark.parametrize("fault", [[None, None], InputError("cannot import numpy")])
async def test_a_host_that_fails_what_another_can_run_is_broken(fault):
    first, *_ = hosts_with(fault, [1, 0], [None, None], HostLost("dead"))
    for _ in range(STRIKES):
        assert not first.broken.done()
        assert await rewards(first) == [1, 0]
    assert "h0" in first.broken.result()


async def test_a_group_that_works_clears_the_strikes():
    first, hosts, _ = hosts_with(None, [1, 1])
    for outcome in ([[None, None]] * (STRIKES - 1) + [[0, 0]]) * 2:
        hosts[0].outcome = outcome
        await rewards(first)
    assert not first.broken.done()


@pytest.mark.parametrize("outcome", [[0, 0], [None, 0]])
async def test_no_reward_gets_a_second_chance(outcome):
    first, hosts, _ = hosts_with(outcome, [1, 1])
    assert await rewards(first) == outcome
    assert hosts[1].calls == 0


async def test_a_broken_task_blames_no_host_and_is_tried_twice():
    first, hosts, peers = hosts_with(*[[None, None]] * 10)
    for host in peers.up.values():
        host.has_worked = True
    for _ in range(2 * STRIKES):
        assert await rewards(first) == [None, None]
    assert sum(host.calls for host in hosts) == 4 * STRIKES
    assert not first.broken.done()


async def test_bad_input_on_every_host_is_raised():
    first, *_ = hosts_with(InputError("cannot import numpy"), InputError("cannot import numpy"))
    with pytest.raises(InputError, match=r"^host h1: cannot import numpy$"):
        await rewards(first)


@pytest.mark.parametrize("loss", [HostLost, PoolLost])
async def test_losses_are_for_the_runner(loss):
    first, *_ = hosts_with(loss("gone"), [1, 1])
    with pytest.raises(loss):
        await rewards(first)


async def test_it_waits_for_a_host_that_is_starting():
    first, _, peers = hosts_with([None, None], any_starting=lambda: True)
    group = asyncio.create_task(rewards(first))
    await asyncio.sleep(0)
    peers.up["late"] = CheckedHost(Scripted("late", [1, 1]), peers)
    assert await group == [1, 1]
