"""Pools that follow the weights, lag, die and fail to start. `sealed/test_pools.py` has Ray."""

import asyncio
import tomllib

import pytest

from cluster.pooling import TOY, Pooled, at_once, for_ever, hurry, raising
from envfarm.cluster.pools.recipe import Kind, seats_of
from envfarm.config import RunConfig
from envfarm.errors import InputError, PolicyDown, PolicyError, WeightsRefused
from support import ROOT, until


@pytest.fixture
async def rig(monkeypatch):
    hurry(monkeypatch)
    async with Pooled() as rig:
        yield rig


async def train(rig, *names):
    await rig.start(pools=names, trains=True)
    await until(lambda: set(rig.versions.values()) == {0})


async def test_the_trainer_waits_for_no_pool_and_a_group_waits_for_its_version(rig):
    await train(rig, "slow")
    gate, asked = asyncio.Event(), []
    rig.copy("slow").loading = lambda version: asked.append(version) or gate.wait()
    await rig.learner.swap(1)
    await until(lambda: asked)
    for version in (2, 3, 4):
        await rig.learner.swap(version)
    waiting = asyncio.create_task(rig.sample(version=4))
    assert await rig.sample(version=0) == {0} and not waiting.done()
    assert rig.versions == {"slow": 0}
    gate.set()
    assert await waiting == {4} and asked == [1, 4]


async def test_a_pool_that_is_cut_off_gets_no_work_until_it_has_caught_up(rig, caplog, monkeypatch):
    monkeypatch.setattr("envfarm.cluster.runner.SPREAD_SECONDS", 0.01)
    await train(rig, "near", "far")
    rig.copy("far").loading = raising(PolicyError("the weight store failed"))
    for version in (1, 2, 3):
        await rig.learner.swap(version)
        assert await rig.sample(version, groups=4) == {version}
    assert set(rig.host.given) == {"near"} and rig.trainer.published == 1
    assert caplog.text.count("pool far: the weight store failed; it tries again") == 1
    rig.copy("far").loading = at_once
    await until(lambda: rig.versions["far"] == 3)
    assert await rig.sample(3, groups=4) == {3} and "far" in rig.host.given


async def test_a_version_that_every_pool_refuses_is_published_again(rig):
    await train(rig, "a", "b", "cut-off")

    async def damaged(version):
        if rig.trainer.published < 2:
            raise WeightsRefused("cannot load version 1: a checksum failed")

    rig.copy("a").loading = rig.copy("b").loading = damaged
    rig.copy("cut-off").loading = raising(PolicyError("the weight store failed"))
    await rig.learner.swap(1)
    assert await rig.sample(1) == {1} and rig.trainer.published == 2


async def test_a_second_refusal_ends_the_run(rig):
    await train(rig, "a", "b")
    for name in "ab":
        rig.copy(name).loading = raising(WeightsRefused("a checksum failed"))
    await rig.learner.swap(1)
    with pytest.raises(WeightsRefused, match="a checksum failed"):
        await rig.sample(1)
    assert rig.trainer.published == 2


async def test_one_pools_refusal_does_not_empty_the_store_for_the_rest(rig):
    await train(rig, "a", "b")
    rig.copy("b").loading = raising(WeightsRefused("a checksum failed"))
    await rig.learner.swap(1)
    await until(lambda: rig.link("b").actor.calls.count("load") > 3)
    assert rig.versions == {"a": 1, "b": 0} and rig.trainer.published == 1


async def test_a_pool_whose_event_loop_is_stuck_is_replaced(rig, monkeypatch):
    monkeypatch.setattr("envfarm.cluster.pools.keeper.RELEASE_SECONDS", 0.01)
    await rig.start(trains=True)
    rig.copy().thinking = rig.link().actor.actor.report = for_ever
    rig.session.config = rig.session.config.model_copy(update={"lease_seconds": 0.5})
    assert await asyncio.wait_for(rig.sample(), 30) == {0}
    assert rig.host.given[0] == "main" and rig.host.given[-1] == "main#2"


@pytest.mark.parametrize("how", ["killed", "engines down"])
async def test_a_lost_pool_is_replaced_and_its_group_runs_again(rig, how):
    await rig.start(trains=True)
    await rig.learner.swap(1)
    old = rig.link()
    rig.copy().thinking = for_ever if how == "killed" else raising(PolicyDown("no engine is up"))
    sampling = asyncio.create_task(rig.sample(1))
    await until(lambda: "take_turn" in old.actor.calls)
    if how == "killed":
        old.actor.kill()
    assert await sampling == {1}
    assert rig.host.given[0] == "main" and rig.host.given[-1] == "main#2"
    assert list(rig.runner.status().pools) == ["main#2"]


async def test_a_pool_that_cannot_be_placed_holds_no_other_up(rig, caplog):
    await rig.start(pools=["near", {"name": "far", "resources": {"nowhere": 2}}])
    assert await rig.sample() == {0} and rig.versions == {"near": 0, "far": None}
    assert "pool far: no node of the cluster has the resources nowhere = 2" in caplog.text
    rig.session.handles[1].placed.set()
    await until(lambda: rig.versions["far"] == 0)


@pytest.mark.parametrize(
    ("pools", "message"),
    [
        ([{"resources": {"nowhere": 1}}], "no node of the cluster has the resources nowhere = 1"),
        ([{"policy": f"{TOY}:broken"}], "cannot load model broken: no such tensor"),
        ([{"policy": "noop"}], "policy noop is not of the kind of the run's policy"),
        ([{"name": "us"}, {"policy": f"{TOY}:half"}], "its weights are .*set sampling.dtype"),
    ],
)
async def test_a_bad_pool_is_bad_input(rig, pools, message):
    with pytest.raises(InputError, match=f"^cluster.pools: (eu|us): {message}"):
        tables = [{"name": "eu"} | pool for pool in pools]
        await rig.start(pools=tables, trains=True, cluster={"outage_seconds": 0.05})
        await rig.sample(version=1)


async def test_two_pools_cannot_train_on_one_engine(rig):
    with pytest.raises(
        InputError, match="2 pools would load weights into the engine at http://a:1"
    ):
        await rig.start("vllm:http://a:1", pools=[{"name": "eu", "count": 2}], trains=True)


async def test_closing_ends_every_actor(rig):
    await rig.start(pools=[{"name": "eu", "count": 3}])
    await until(lambda: rig.versions == {"eu~1": 0, "eu~2": 0, "eu~3": 0})
    await rig.policy.close()
    assert all(handle.killed.done() for handle in rig.session.handles)
    assert not rig.runner.status().pools


def test_the_manuals_example_is_a_config():
    text = (ROOT / "docs/pools.md").read_text().partition('"regions.toml"')[2].partition("```")[0]
    config = RunConfig.model_validate(tomllib.loads(text))
    seats = seats_of(config, Kind(True, is_engine=True, is_service=False, answers_agents=True))
    assert [(seat.name, seat.resources) for seat in seats] == [("us", {"us": 1}), ("eu", {"eu": 1})]
