"""What needs no running Ray. `sealed/test_trainer.py` has the rest of placing a trainer."""

import asyncio
import re

import pytest

from envfarm.cluster.session import Node
from envfarm.cluster.trainers.placed import first_cause
from envfarm.cluster.trainers.reservation import check_resources, shortage
from envfarm.cluster.trainers.seating import Spot, environments, interface_of
from envfarm.config import Train
from envfarm.errors import InputError, TrainerError

ECHO = TrainerError("rank 0 exited with status 1: [gloo/tcp/pair.cc] Connection closed by peer")
LOSS = TrainerError("rank 1 of the trainer was lost")


@pytest.mark.parametrize(
    ("resources", "train", "message"),
    [
        ({"GPU": 8}, {"ranks": 8}, "cluster.trainer: GPU is 8, but a rank takes one"),
        ({"GPU": 0.5}, {"ranks": 2}, "cluster.trainer: GPU is 0.5"),
        ({"GPU": 1}, {"device": "cuda:4"}, "train.device: with cluster.trainer, Ray picks"),
        ({"CPU": 1}, {"device": "cuda"}, "add GPU = 1"),
        ({"CPU": 1.5}, {}, "cluster.trainer.CPU: Ray takes"),
        ({"CPU": 1e-9}, {}, "cluster.trainer.CPU: Ray takes"),
    ],
)
def test_resources_that_no_rank_can_use_are_refused(resources, train, message):
    with pytest.raises(InputError, match=re.escape(message)):
        check_resources(resources, Train(**train))


def test_room_is_counted_node_by_node():
    totals = [{"GPU": 4, "CPU": 9}, {"CPU": 64}, {"GPU": 1, "CPU": 3}, {"GPU": 8, "CPU": 64}]
    nodes = [Node(str(n), "", each, is_draining=n == 3) for n, each in enumerate(totals)]
    assert shortage(nodes, {"GPU": 1, "CPU": 4}, 2) is None
    assert "room for 2 with GPU = 1, CPU = 4" in shortage(nodes, {"GPU": 1, "CPU": 4}, 3)
    assert shortage(nodes, {"GPU": 0.1}, 50) is None
    assert shortage(nodes, {"gpu": 1}, 1) == "no node has the resource 'gpu'"


def test_each_rank_finds_its_own_gpu_among_those_of_its_node():
    spots = [Spot("a", "first", ["5"]), Spot("a", "first", ["2"]), Spot("b", "second", ["7"])]
    told = environments(spots, 99)
    own = [each["CUDA_VISIBLE_DEVICES"].split(",")[int(each["LOCAL_RANK"])] for each in told]
    assert own == ["5", "2", "7"]
    assert [(each["RANK"], each["LOCAL_WORLD_SIZE"]) for each in told] == [
        *zip("012", "221", strict=True)
    ]
    assert {(each["MASTER_ADDR"], each["MASTER_PORT"]) for each in told} == {("first", "99")}


def test_ranks_talk_on_the_interface_that_ray_uses(monkeypatch):
    def having(*addresses):
        return [type("Address", (), {"address": each}) for each in addresses]

    found = {"eth0": having("192.0.2.1"), "eth1": having("fe80::1", "192.0.2.7")}
    monkeypatch.setattr("psutil.net_if_addrs", lambda: found)
    assert [*map(interface_of, ["192.0.2.7", "127.0.0.3", "192.0.2.9"])] == ["eth1", "lo", None]


@pytest.mark.parametrize(
    ("endings", "patience", "cause"),
    [
        ([None, None], 60, None),
        ([ECHO, LOSS, "hangs"], 60, LOSS),
        ([ECHO, None], 60, ECHO),
        ([ECHO, "hangs"], 0.01, ECHO),
    ],
)
async def test_a_rank_that_only_missed_another_is_blamed_last(endings, patience, cause):
    async def answer(turn, ending):
        await asyncio.sleep(3600 if ending == "hangs" else turn / 100)
        if ending:
            raise ending

    answers = [asyncio.create_task(answer(*each)) for each in enumerate(endings)]
    assert await first_cause(answers, patience) is cause
    answers[-1].cancel()
