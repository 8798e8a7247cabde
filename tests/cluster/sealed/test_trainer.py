"""Ranks on real Ray nodes, each with a cache of its own, against a trainer in this process."""

import json
import os
import signal
from contextlib import asynccontextmanager
from pathlib import Path
from random import Random

import pytest
from transformers import AutoModelForCausalLM

from envfarm.cluster.depot import Depot
from envfarm.cluster.session import connect
from envfarm.cluster.trainers import place_trainer
from envfarm.config import RunConfig
from envfarm.errors import InputError, TrainerError
from envfarm.policy.learning import Feed, TrainerSetup
from envfarm_trainer import advantages
from envfarm_trainer.client import GrpoTrainer
from envfarm_trainer.grpo import Learner
from envfarm_trainer.store import Store
from envfarm_trainer.weights import Weights
from support import until
from trainer.test_ranks import TRAIN, assert_alike
from trainer.tiny import group, random_segment, save_model
from trainer.trainees import LORA, assert_same

RANK = {"rank": 1}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("a model"), "qwen3_moe")


def configured(address, model, train=None, **cluster):
    return RunConfig.model_validate(
        {
            "tasks": "-",
            "policy": f"hf:{model}",
            "group_size": 2,
            "train": TRAIN | {"ranks": 2} | (train or {}),
            "cluster": {"address": address, "trainer": RANK, "lease_seconds": 30} | cluster,
        }
    )


@asynccontextmanager
async def placing(config, store):
    """Gives a function that opens a trainer."""
    store.mkdir(exist_ok=True)
    trainers = []
    async with connect(config.cluster) as session, Depot.open(session, config) as depot:

        async def open_(**fields):
            model, url = config.policy.removeprefix("hf:"), depot.share_store(str(store))
            setup = TrainerSetup(model, config.train, 0, url, **fields)
            trainers.append(trainer := place_trainer(setup, config, session, depot))
            await trainer.open()
            return trainer

        try:
            yield open_
        finally:
            for trainer in trainers:
                await trainer.close()


def groups(seed):
    random = Random(seed)
    return [group([1.0, 0.0, 0.25, 0.5, 0.0], [[random_segment(random)] for _ in range(5)])]


def ranks_on(*nodes):
    found = (process for node in nodes for process in node.processes("python"))
    return [each for each in found if each.cmdline()[1:] == ["-P", "-m", "envfarm_trainer"]]


def settings_in(file):
    """peft writes a set, whose order differs from process to process."""
    settings = json.loads(file.read_text())
    return settings | {"target_modules": sorted(settings.get("target_modules", []))}


def files_in(folder):
    return sorted(path.relative_to(folder) for path in folder.rglob("*"))


@pytest.mark.parametrize(("train", "has_store"), [({}, False), (LORA, True)], ids=["full", "lora"])
async def test_two_nodes_make_the_local_update_and_resume(
    cluster, model, tmp_path, train, has_store
):
    head, *nodes = cluster.start(), cluster.start(RANK), cluster.start(RANK)
    store = {"store": str(tmp_path / "shared")} if has_store else {}
    config = configured(cluster.address, model, train | {"kl_penalty": 0.1}, **store)
    one = Learner(TrainerSetup(model, config.train.model_copy(update={"ranks": 1}), 0, "unused"))

    async def step(trainer, seed):
        metrics = await trainer.step(groups(seed))
        expected = one.step(advantages.rollouts(groups(seed), config.train))
        for name in ("loss", "grad_norm", "mismatch_kl", "tokens"):
            assert metrics[name] == pytest.approx(expected[name], rel=1e-4, abs=1e-6), name

    async with placing(config, tmp_path / "weights") as open_:
        two = await open_()
        assert [len(ranks_on(node)) for node in (head, *nodes)] == [0, 1, 1]
        listening = [c for p in ranks_on(*nodes) for c in p.net_connections() if not c.raddr]
        assert all(each.laddr.ip.startswith("127.") for each in listening)
        await two.publish(Feed("float32"))
        await step(two, 0)
        segments = [each.segments for each in groups(0)[0].episodes]
        assert await two.reference_kl(segments) == pytest.approx(one.reference_kl(segments), 1e-3)
        logprobs = await two.logprobs(segments[0], 1)
        assert logprobs == pytest.approx(one.logprobs(segments[0], 1), 1e-4)

        one.save(ours := tmp_path / "one")
        await two.save(theirs := tmp_path / "two")
        assert_alike(ours, theirs)
        assert files_in(ours) == files_in(theirs)
        for file in ours.rglob("*.json"):
            if file.name != "state.json":
                assert settings_in(file) == settings_in(theirs / file.relative_to(ours))
        assert not [file for node in nodes for file in node.home.glob("live/**/*.safetensors")]

        [published] = {file.parent for file in tmp_path.rglob("000001.delta")}
        sampler, saved = map(AutoModelForCausalLM.from_pretrained, (model, theirs))
        weights = Weights(sampler)
        weights.swap(weights.stage(Store(str(published)), 1))
        assert_same(sampler.state_dict(), saved.state_dict())

        await step(two, 1)
        await two.save(tmp_path / "unbroken")
        lost = nodes.pop()
        rank = ranks_on(lost)[0].environ()["RANK"]
        lost.kill()
        message = rf"^rank {rank} of the trainer was lost on node {lost.ip}/.*--resume goes on"
        for _ in range(2):
            with pytest.raises(TrainerError, match=message):
                await two.step(groups(2))
        assert not ranks_on(*nodes)
        await two.close()

        nodes.append(cluster.start(RANK))
        resumed = await open_(checkpoint=theirs, version=1)
        await resumed.step(groups(1))
        await resumed.save(tmp_path / "resumed")
        assert_alike(tmp_path / "resumed", tmp_path / "unbroken", tolerance=0)

        [killed] = [each for each in ranks_on(*nodes) if each.environ()["RANK"] == "1"]
        killed.kill()
        with pytest.raises(TrainerError, match=r"^rank 1 of the trainer was killed by signal 9"):
            await resumed.step(groups(2))
        assert not ranks_on(*nodes)


async def test_one_rank_elsewhere_names_a_damaged_checkpoint_and_ends_with_its_lease(
    cluster, model, tmp_path
):
    _, node = cluster.start(), cluster.start(RANK)
    config = configured(cluster.address, model, {"ranks": 1}, lease_seconds=15)
    Learner(TrainerSetup(model, config.train, 0, "unused")).save(damaged := tmp_path / "step-1")
    (damaged / "model.safetensors").write_text("damaged")
    async with placing(config, tmp_path / "weights") as open_:
        with pytest.raises(InputError, match=f"^cannot resume from {damaged}: model.* is damaged"):
            await open_(checkpoint=damaged, version=1)
    async with placing(config, tmp_path / "weights") as open_:
        assert (await (await open_()).step(groups(0)))["grad_norm"] > 0
        [process] = ranks_on(node)
        # It neither hears from the controller nor learns that it is gone.
        [raylet] = node.processes("raylet")
        raylet.send_signal(signal.SIGSTOP)
        await until(lambda: process not in ranks_on(node))


class Seated:
    """Its checkpoint has a file from each rank, with what that was told."""

    def __init__(self, setup):
        self.told = {"model": setup.model}

    def take_seat(self, seat):
        self.told |= seat.environment

    async def open(self, *_):
        self.told["own"] = os.environ.get("CUDA_VISIBLE_DEVICES")

    close = publish = reference_kl = step = open

    async def save(self, directory):
        directory.mkdir()
        (directory / self.told["RANK"]).write_text(json.dumps(self.told))


async def test_ray_assigns_the_gpus_and_the_first_rank_is_beside_the_controller(
    cluster, model, tmp_path
):
    """The GPUs are only numbers that Ray was given."""
    head = cluster.start(RAY_OVERRIDE_RESOURCES='{"GPU": 1}')
    other = cluster.start(RAY_OVERRIDE_RESOURCES='{"GPU": 2}')
    train = {"ranks": 3, "trainer": "cluster.sealed.test_trainer:Seated"}
    config = configured(cluster.address, model, train, trainer={"GPU": 1})
    async with placing(config, tmp_path / "weights") as open_:
        await (await open_()).save(tmp_path / "told")
    first, *rest = (json.loads((tmp_path / "told" / rank).read_text()) for rank in "012")
    assert (first["model"], first["MASTER_ADDR"], first["own"]) == (model, head.ip, "0")
    assert {each["own"] for each in rest} == {"0", "1"}
    for each in rest:
        assert each["CUDA_VISIBLE_DEVICES"].split(",")[int(each["LOCAL_RANK"])] == each["own"]
        assert Path(each["model"]).is_relative_to(other.home)


async def test_resources_that_are_missing_or_taken_are_named(cluster, model, tmp_path, caplog):
    cluster.start(RANK)
    config = configured(cluster.address, model, outage_seconds=1)
    async with placing(config, tmp_path) as open_:
        with pytest.raises(
            InputError, match=r"ranks is 2, but the nodes have room for 1 with rank"
        ):
            await open_()
    assert "waiting up to 1 s for room" in caplog.text

    train = {"ranks": 1, "trainer": "cluster.sealed.test_trainer:Seated"}
    async with placing(
        configured(cluster.address, model, train, outage_seconds=1), tmp_path
    ) as open_:
        first = await open_()
        with pytest.raises(TrainerError, match="the resources are in use"):
            await open_()
        await first.close()
        await open_()


async def test_a_private_ray_waits_for_nothing_and_by_default_places_nothing(model, tmp_path):
    async with placing(configured("local", model, trainer={"TPU": 1}), tmp_path) as open_:
        with pytest.raises(InputError, match=r"^cluster\.trainer: no node has the resource 'TPU'$"):
            await open_()
    async with placing(configured("local", model, {"ranks": 1}, trainer={}), tmp_path) as open_:
        assert isinstance(await open_(), GrpoTrainer)
    async with placing(configured("local", model, trainer={"CPU": 0.5}), tmp_path) as open_:
        trainer = await open_()
        await trainer.step(groups(0))
        await trainer.save(tmp_path / "saved")
    assert (tmp_path / "saved/trainer/state.json").exists()
