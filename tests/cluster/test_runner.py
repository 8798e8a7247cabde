"""`ClusterRunner` over hosts that do what a test tells them, in virtual time."""

import asyncio
import functools
from collections import Counter
from random import Random
from types import SimpleNamespace

import looptime
import pytest

from envfarm.cluster.links import HostLost, PoolLost
from envfarm.cluster.placement import DEPTH
from envfarm.cluster.runner import MOST_LOSSES, SPREAD_SECONDS, ClusterRunner
from envfarm.config import RunConfig
from envfarm.controller.group import GroupRequest
from envfarm.episode import Episode, Group, Status
from envfarm.errors import FarmError, InputError
from support import add_task

TASK = add_task()


def in_virtual_time(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        loop = looptime.new_event_loop(noop_cycles=0, idle_timeout=1)
        try:
            loop.run_until_complete(test(*args, **kwargs))
        finally:
            loop.close()

    return run


class Host:
    """Each episode's `forfeit` names the host that ran it."""

    def __init__(self, name, act=lambda request, pool: asyncio.sleep(10)):
        self.name, self.act = name, act
        self.started, self.running = [], set()

    async def run_group(self, request, pool):
        self.started.append((request.id, pool and pool.name))
        self.running.add(request.id)
        try:
            await self.act(request, pool)
        finally:
            self.running.discard(request.id)
        fields = {"task": "t", "status": Status.FINISHED, "reward": 1, "forfeit": self.name}
        episodes = [Episode(id=id_, **fields) for id_ in request.episode_ids]
        return Group(id=request.id, task="t", episodes=episodes)


def pool(name):
    return SimpleNamespace(name=name)


def runner_of(*hosts, concurrency=4, **settings):
    cluster = {"address": "local", "outage_seconds": 100}
    config = {"tasks": "-", "policy": "-", "concurrency": concurrency, "cluster": cluster}
    runner = ClusterRunner(RunConfig(**config | settings))
    for host in hosts:
        runner.add_host(host)
    return runner


def submit(runner, name, task=TASK, size=2, **fields):
    request = GroupRequest(id=str(name), task=task, size=size, **fields)
    return asyncio.create_task(runner.run_group(request))


def now():
    return asyncio.get_running_loop().time()


async def ran_on(group):
    return (await group).episodes[0].forfeit


@in_virtual_time
async def test_groups_spread_evenly_and_the_rest_wait_for_a_host_that_joins():
    runner = runner_of(a := Host("a"), b := Host("b"))
    groups = [submit(runner, n) for n in range(6 * DEPTH)]
    await asyncio.sleep(1)
    assert len(a.running) == len(b.running) == runner.groups_on("a") == 2 * DEPTH
    assert runner.status().waiting == 2 * DEPTH
    runner.add_host(c := Host("c"))
    await asyncio.gather(*groups)
    assert (len(c.started), now()) == (2 * DEPTH, 11)


@in_virtual_time
async def test_the_room_of_episodes_that_have_ended_goes_to_other_groups():
    runner = runner_of(host := Host("a"))
    groups = [submit(runner, n, size=4) for n in range(2 * DEPTH)]
    for ended, running in [({}, 0), ({"0": 3, "gone": 4}, 1), ({"0": 3, "1": 1}, 1), ({"2": 0}, 1)]:
        await asyncio.sleep(1)
        runner.note_ended("a", ended)
        assert runner.groups_on("a") == DEPTH + running
    await asyncio.gather(*groups)
    assert len(host.started) == 2 * DEPTH


@in_virtual_time
async def test_a_failure_reaches_groups_that_run_or_wait_or_come_later():
    runner = runner_of(host := Host("a"), concurrency=1)
    groups = [submit(runner, n) for n in range(3)]
    await asyncio.sleep(1)
    runner.fail(error := InputError("bad"))
    groups.append(submit(runner, 3))
    assert await asyncio.gather(*groups, return_exceptions=True) == [error] * 4
    assert (now(), len(host.started), host.running) == (1, 1, set())


@in_virtual_time
async def test_groups_larger_than_a_host_still_reach_every_host():
    runner = runner_of(*(hosts := [Host(name) for name in "abc"]), concurrency=1, group_size=8)
    await asyncio.gather(*(submit(runner, n, size=8) for n in range(6)))
    assert ([len(host.started) for host in hosts], now(), runner.capacity) == ([2, 2, 2], 20, 24)


@in_virtual_time
async def test_the_most_urgent_go_first_and_equals_in_their_order():
    runner = runner_of(concurrency=1)
    groups = [submit(runner, n, due=due, version=n) for n, due in enumerate([3, 1, 2, 1])]
    await asyncio.sleep(1)
    runner.add_host(host := Host("a"))
    await asyncio.gather(*groups)
    assert [name for name, _ in host.started] == ["1", "3", "2", "0"]


@in_virtual_time
async def test_a_task_returns_to_its_snapshot_unless_it_would_queue_there():
    runner = runner_of(*(Host(str(n)) for n in range(8)))
    tasks = [add_task(name=str(n), setup="make") for n in range(5)]
    first = [await ran_on(submit(runner, n, task)) for n, task in enumerate(tasks)]
    again = [await ran_on(submit(runner, n, task)) for n, task in enumerate(tasks)]
    assert first == again and len(set(first)) == 5
    runner = runner_of(Host("a"), Host("b"))
    await asyncio.gather(*(submit(runner, n, tasks[n], size=4) for n in range(3)))
    hosts = [submit(runner, n, tasks[n], size=4) for n in (2, 0)]
    assert [await ran_on(each) for each in hosts] == ["a", "b"]


@in_virtual_time
async def test_a_pool_that_lags_gets_only_what_it_may_sample_and_holds_nothing_up():
    runner = runner_of(host := Host("a"), concurrency=100)
    runner.require_pools()
    runner.set_pool(pool("old"), 1)
    runner.set_pool(pool("new"), 2)
    versions = [3, 2, 2, 1, 1, 1, 1]
    groups = [submit(runner, n, version=version) for n, version in enumerate(versions)]
    await asyncio.sleep(1)
    assert host.started[:4] == [("1", "new"), ("2", "new"), ("3", "old"), ("4", "old")]
    assert Counter(name for _, name in host.started) == {"old": 3, "new": 3}
    runner.set_pool(pool("old"), 3)
    await asyncio.gather(*groups)
    assert (host.started[-1], now()) == (("0", "old"), 11)
    assert runner.status().pools == {"old": 3, "new": 2}


@pytest.mark.parametrize("submits_first", [True, False])
@in_virtual_time
async def test_pools_that_get_a_version_one_after_another_share_its_groups(submits_first):
    runner = runner_of(host := Host("a"), concurrency=100)
    runner.require_pools()
    first, *others = pools = [pool(name) for name in "pqrs"]
    for each in pools:
        runner.set_pool(each, 0)
    groups = [submit(runner, n, version=1) for n in range(8 * submits_first)]
    await asyncio.sleep(1)
    runner.set_pool(first, 1)
    groups = groups or [submit(runner, n, version=1) for n in range(8)]
    for each in others:
        await asyncio.sleep(1)
        runner.set_pool(each, 1)
    await asyncio.gather(*groups)
    assert Counter(name for _, name in host.started) == dict.fromkeys("pqrs", 2)


@in_virtual_time
async def test_a_pool_that_falls_behind_is_waited_for_once_and_briefly():
    runner = runner_of(host := Host("a"), concurrency=100)
    runner.require_pools()
    runner.set_pool(quick := pool("quick"), 0)
    runner.set_pool(pool("stuck"), 0)
    ends = []
    for version in (1, 2):
        runner.set_pool(quick, version)
        await asyncio.gather(*(submit(runner, n, version=version) for n in range(4)))
        ends.append(now())
    assert ends == [SPREAD_SECONDS + 10, SPREAD_SECONDS + 20]
    assert {name for _, name in host.started} == {"quick"}


async def deaf(request, pool):
    """It answers late, and cannot be told to stop."""
    with pytest.raises(asyncio.CancelledError):
        await asyncio.sleep(1000)
    await asyncio.sleep(3)


@in_virtual_time
async def test_a_removed_hosts_groups_run_again_at_once_and_its_late_result_is_dropped():
    runner = runner_of(Host("a", deaf))
    group = submit(runner, 0)
    await asyncio.sleep(1)
    runner.add_host(Host("b"))
    runner.remove_host("a")
    assert (await ran_on(group), now()) == ("b", 11)
    status = runner.status()
    assert (status.hosts, status.hosts_lost, status.run_again, status.finished) == (1, 1, 1, 1)


@in_virtual_time
async def test_a_draining_host_finishes_its_groups_and_gets_no_more():
    runner = runner_of(Host("a"))
    first = submit(runner, 0)
    await asyncio.sleep(1)
    runner.drain_host("a")
    second = submit(runner, 1)
    assert await ran_on(first) == "a"
    assert (runner.status().draining, runner.groups_on("a")) == (1, 0)
    runner.remove_host("a")
    runner.add_host(Host("b"))
    assert (await ran_on(second), runner.status().hosts_lost) == ("b", 0)


@pytest.mark.parametrize(("kind", "loss"), [("host", HostLost), ("pool", PoolLost)])
@in_virtual_time
async def test_a_group_that_kills_all_that_it_meets_ends_in_errors(kind, loss):
    async def die(request, pool):
        raise loss("gone")

    runner = runner_of(*(Host(str(n), die) for n in range(20)))
    for n in range(20):
        runner.set_pool(pool(str(n)), 0)
    group = await submit(runner, "g", size=3, recorded={1})
    assert [(e.id, e.status, e.reward) for e in group.episodes] == [
        ("g-000", Status.ERROR, None),
        ("g-002", Status.ERROR, None),
    ]
    assert f"{MOST_LOSSES[kind]} {kind}s were lost" in group.episodes[0].error
    status = runner.status()
    assert (status.hosts + len(status.pools), status.given_up) == (40 - MOST_LOSSES[kind], 1)


@in_virtual_time
async def test_late_news_of_a_pools_death_does_not_remove_its_replacement():
    old = pool("p")

    async def act(request, pool):
        await asyncio.sleep(10)
        if pool is old:
            raise PoolLost("gone")

    runner = runner_of(Host("a", act))
    runner.require_pools()
    runner.set_pool(old, 0)
    group = submit(runner, 0)
    await asyncio.sleep(1)
    runner.set_pool(SimpleNamespace(name="p", actor="another"), 0)
    assert (await ran_on(group), now()) == ("a", 20)


@in_virtual_time
async def test_any_other_failure_is_raised_as_itself_and_frees_the_room():
    async def refuse(request, pool):
        raise InputError("bad")

    runner = runner_of(Host("a", refuse))
    with pytest.raises(InputError, match="bad"):
        await submit(runner, 0)
    assert (runner.status().running, runner.status().hosts) == (0, 1)


@pytest.mark.parametrize(
    ("hosts", "pools", "cause"),
    [
        ("", "p", "no host has been able to take work for 100 s"),
        ("a", "", "no inference pool has been up for 100 s"),
        ("a", "p", "no inference pool has had version 2 of the weights for 100 s"),
    ],
)
@in_virtual_time
async def test_an_outage_fails_the_run_and_is_counted_from_when_work_first_waits(
    hosts, pools, cause
):
    runner = runner_of(*map(Host, hosts))
    runner.require_pools()
    for name in pools:
        runner.set_pool(pool(name), 1)
    await asyncio.sleep(500)
    with pytest.raises(FarmError, match=cause + r" \(cluster.outage_seconds\)"):
        await submit(runner, 0, version=2)
    assert (now(), runner.status().waiting) == (600, 0)


@in_virtual_time
async def test_a_long_queue_or_a_pool_that_keeps_catching_up_is_no_outage():
    runner = runner_of(Host("a"), concurrency=1)
    runner.require_pools()
    groups = [submit(runner, n, version=n // 20) for n in range(80)]
    for version in range(4):
        await asyncio.sleep(90)
        runner.set_pool(pool("p"), version)
    await asyncio.gather(*groups)
    assert now() == 890


@pytest.mark.parametrize("seed", range(25))
@in_virtual_time
async def test_each_group_ends_once_whatever_joins_drains_dies_or_is_cancelled(seed):
    random, runner = Random(seed), runner_of()
    runner.require_pools()
    hosts, is_open, removed_at, versions, groups, cancelled = {}, {}, {}, {}, {}, set()
    finished_at = {}

    def add_host():
        name = f"h{len(hosts)}"

        async def act(request, pool):
            assert pool.version >= request.version
            assert runner.groups_on(name) <= (DEPTH + 1) * 4
            try:
                await asyncio.sleep(random.randint(0, 9))
            except asyncio.CancelledError:
                if name not in removed_at:
                    raise
                await asyncio.sleep(random.randint(1, 3))
            if (luck := random.random()) < 0.06:
                raise HostLost(name) if luck < 0.03 else PoolLost(pool.name)
            finished_at[request.id, name] = now()

        hosts[name] = is_open[name] = Host(name, act)
        runner.add_host(hosts[name])

    def set_pool(name, version):
        versions[name] = version
        runner.set_pool(SimpleNamespace(name=name, version=version), version)

    drained_with = {}
    for _ in range(150):
        host, name = random.choice([*is_open] or [None]), random.choice("pqr")
        match random.choice(
            ["group"] * 6 + ["join", "join", "drain", "die", "cancel", "pool", "pool", "cut"]
        ):
            case "group":
                fields = {"due": random.randrange(5), "version": random.randrange(3)}
                task = add_task(name=str(random.randrange(4)), setup="make")
                groups[str(len(groups))] = submit(runner, len(groups), task, **fields)
            case "join":
                add_host()
            case "drain" if host:
                runner.drain_host(is_open.pop(host).name)
                drained_with[host] = len(hosts[host].started) + runner.groups_on(host)
            case "die" if hosts:
                removed_at.setdefault(host := random.choice([*hosts]), now())
                runner.remove_host(host)
            case "cancel" if groups:
                if groups[id_ := random.choice([*groups])].cancel():
                    cancelled.add(id_)
            case "pool":
                set_pool(name, min(versions.get(name, -1) + 1, 2))
            case "report" if host:
                runner.note_ended(host, dict.fromkeys(hosts[host].running, 1))
            case "cut":
                runner.remove_pool(name)
        if random.random() < 0.6:
            await asyncio.sleep(random.choice([0, 0, 1]))
    while not all(group.done() for group in groups.values()):
        add_host()
        set_pool("p", 2)
        await asyncio.sleep(5)
    await asyncio.sleep(5)

    assert {id_ for id_, group in groups.items() if group.cancelled()} == cancelled
    results = {id_: group.result() for id_, group in groups.items() if id_ not in cancelled}
    for id_, group in results.items():
        assert [episode.id for episode in group.episodes] == [f"{id_}-000", f"{id_}-001"]
        if host := group.episodes[0].forfeit:
            assert finished_at[id_, host] <= removed_at.get(host, now())
        # No host that is still trusted has done it as well.
        assert {h for g, h in finished_at if g == id_ and h not in removed_at} <= {host}
    assert all(len(hosts[host].started) <= most for host, most in drained_with.items())
    assert not any(host.running or runner.groups_on(name) for name, host in hosts.items())
    status = runner.status()
    assert (status.running, status.waiting) == (0, 0)
    assert status.finished + status.given_up == len(results)
    assert asyncio.all_tasks() == {asyncio.current_task()}
