"""Real nodes with empty caches and no network, real VMs, and a real S3 server."""

import asyncio
import os
import pickle
import secrets
import shutil
import subprocess
from contextlib import asynccontextmanager, closing
from pathlib import Path

import fsspec
import pytest

from cluster import seaweed
from cluster.depot_actors import Visitor
from cluster.nodes import Cluster
from envfarm.cluster.depot import Depot
from envfarm.cluster.depot.depot import check_store
from envfarm.cluster.session import call, connect
from envfarm.config import RunConfig
from envfarm.errors import FarmError, InputError
from envfarm.farm.images import get_image
from support import add_task, until, write_files

pytestmark = pytest.mark.vm

TOKEN = "head -c 12 /dev/urandom | base64 > /token"


@pytest.fixture(scope="module")
def nodes():
    """A head and three more. None has the store's keys."""
    path = f"{os.environ['PYTHONPATH']}:{seaweed.CLIENT}"
    with closing(Cluster()) as cluster:
        started = [cluster.start(warm=False, PYTHONPATH=path) for _ in range(4)]
        yield started
        print(cluster.logs())


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with closing(seaweed.Seaweed(tmp_path_factory.mktemp("s3"))) as server:
        yield server


@pytest.fixture
def s3(nodes, server, monkeypatch):
    """The file system, and a new bucket's URL."""
    monkeypatch.syspath_prepend(seaweed.CLIENT)
    for name, value in seaweed.ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    files = fsspec.filesystem("s3", skip_instance_cache=True, use_listings_cache=False)
    files.mkdir(bucket := f"bucket-{secrets.token_hex(4)}")
    return files, f"s3://{bucket}/envfarm"


@pytest.fixture(params=["default", "s3", "folder"])
def store(request, tmp_path):
    if request.param == "s3":
        return request.getfixturevalue("s3")[1]
    return str(tmp_path / "shared folder") if request.param == "folder" else None


@asynccontextmanager
async def depot_with(nodes, store, **keys):
    """With a visitor on each node, the controller's first."""
    cluster = nodes[0].cluster.config(store=store, **keys)
    config = RunConfig(tasks="-", policy="oracle", cluster=cluster)
    async with connect(cluster) as session, Depot.open(session, config) as depot:
        await depot.send_runtime()
        in_order = sorted(nodes, key=lambda node: node.id != session.home)
        for node in nodes:
            for kind in ("images", "kernels", "snapshots", "models"):
                shutil.rmtree(node.home / kind, ignore_errors=True)
        yield depot, [session.spawn(Visitor, depot.address, node=node.id) for node in in_order]


async def test_one_host_of_each_type_runs_the_set_up(nodes, s3):
    files, url = s3
    async with depot_with(nodes, url) as (depot, (first, second, late, other)):
        shipment = await depot.send_task(add_task(setup=[TOKEN, f": {secrets.token_hex()}"]))
        digest = (await get_image("python")).digest
        assert files.exists(f"{url}/v1/images/{digest}/manifest")
        looks = (call(host.look.remote(shipment, "cat /token")) for host in (first, second))
        (token,) = set(await asyncio.gather(*looks))
        # Nothing in a snapshot may lead back to where it was made.
        for node in nodes:
            for kind in ("snapshots", "images"):
                shutil.rmtree(node.home / kind, ignore_errors=True)
        assert await call(late.look.remote(shipment, "cat /token")) == token != ""
        assert await call(other.look.remote(shipment, "cat /token", cpu="other")) not in (token, "")

        seen = await call(late.look.remote(shipment, "env; cat /proc/*/environ", "process"))
        assert "PATH" in seen and seaweed.SECRET not in seen
        assert await call(late.variable.remote("AWS_SECRET_ACCESS_KEY")) == seaweed.SECRET
        assert seaweed.SECRET not in repr(depot.address) + repr(shipment)
    places = [nodes[0].cluster._sockets, *(node.home.parent for node in nodes)]
    search = ["grep", "-rlF", "--devices=skip", "--exclude=memory", seaweed.SECRET, *places]
    assert subprocess.run(search, capture_output=True).stdout == b""


async def test_tasks_work_where_the_controllers_paths_do_not(nodes, tmp_path):
    files = {
        "policy.toml": 'base = "python"\nworkdir = "/app"\nenv = { SIDE = "policy" }',
        "verifier.toml": 'base = "python"\nenv = { SIDE = "verifier" }',
        "agent/Dockerfile": "FROM scratch\nCOPY note /opt/agent/note",
        "agent/note": "from the agent's image",
        "broken/Dockerfile": "FROM scratch\nRUN no-such-program",
    }
    folder = write_files(tmp_path / "task", files)
    separate = {"machine": {"image": str(folder / "verifier.toml")}}
    task = add_task(
        {"type": "harbor", "separate": separate},
        image=str(folder / "policy.toml"),
        agent={"command": "true", "image": str(folder / "agent/Dockerfile")},
        tests={"test.sh": "#!/bin/sh\n[ $SIDE = verifier ] && echo 1 > /logs/verifier/reward.txt"},
    )
    async with depot_with(nodes, None) as (depot, (_, host, *_)):
        shipment = await depot.send_task(task)
        broken = await depot.send_task(add_task(image=str(folder / "broken/Dockerfile")))
        shutil.rmtree(folder)
        seen = await call(host.look.remote(shipment, "pwd; echo $SIDE; cat /opt/agent/note"))
        assert seen == "/app\npolicy\nfrom the agent's image"
        assert (await call(host.solve.remote(shipment))).reward == 1
        episode = await call(host.solve.remote(broken))
        assert (episode.status, episode.reward) == ("error", None)
        assert "Dockerfile:2: RUN" in episode.error

        plain = await depot.send_task(add_task())
        assert len(pickle.dumps(plain)) - len(pickle.dumps(plain.task)) < 1500


async def test_damage_and_an_outage_cost_no_reward(nodes, s3, server):
    files, url = s3
    async with depot_with(nodes, url) as (depot, (_, first, second, _)):
        shipment = await depot.send_task(add_task(setup=[TOKEN, f": {secrets.token_hex()}"]))
        assert (await call(first.solve.remote(shipment))).reward == 1
        bundles = {Path(path).parent for path in files.find(url) if path.endswith(".zst")}
        assert {path.parent.name for path in bundles} == {"images", "kernels", "snapshots"}
        for path in bundles:
            part = min(files.glob(f"{path}/*.zst"))
            files.pipe_file(part, files.cat_file(part)[:-1] + b"?")

        solving = asyncio.ensure_future(call(second.solve.remote(shipment)))
        arriving = "images/.envfarm-building-*/*/root.squashfs"
        await until(lambda: any(path for node in nodes for path in node.home.glob(arriving)))
        server.close()
        await asyncio.to_thread(server.start)
        assert (await solving).reward == 1


async def test_folders_and_weights_travel_both_ways(nodes, store, tmp_path):
    weights = secrets.token_bytes(20 << 20)
    model = write_files(tmp_path / "model", {"weights": weights})
    (local := tmp_path / "run/weights").mkdir(parents=True)
    async with depot_with(nodes, store, trainer={"CPU": 1}) as (depot, (near, far, other, _)):
        parcel = await depot.send_folder(model)
        assert await call(near.fetch.remote(parcel)) == (model, weights)
        ((copy, data),) = set(await asyncio.gather(*(call(far.fetch.remote(parcel)) for _ in "12")))
        assert data == weights and copy != model

        for rank, name in [(near, "rank-0"), (far, "rank-1")]:
            await depot.receive_folder(await call(rank.save.remote(name)), tmp_path / "checkpoint")
        arrived = {path.name: path.read_text() for path in (tmp_path / "checkpoint").iterdir()}
        assert arrived == {"rank-0": "rank-0", "rank-1": "rank-1"}

        url = depot.share_store(str(local))
        assert await call(far.publish.remote(url)) == 0
        for pool in (near, other):
            assert await call(pool.follow.remote(url)) == (2, True)
        if not store:
            assert depot.nearby(url) == str(local)
            with pytest.raises(Exception, match="is not in the store"):
                await call(other.follow.remote(f"{url}/../../model"))
    for node in nodes:
        for folder in node.home.glob("checkpoint-*"):
            shutil.rmtree(folder)
    if store:
        files, root = fsspec.url_to_fs(store, skip_instance_cache=True)
        assert [path for path in files.find(root) if "/v1/runs/" in path] == []


async def test_a_folder_that_a_node_does_not_share_is_named(nodes, tmp_path):
    async with depot_with(nodes, str(tmp_path / "store")) as (_, (_, far, *_)):
        await call(far.check.remote())
        shutil.rmtree(tmp_path / "store")
        with pytest.raises(FarmError, match="must be mounted at the same path on every node"):
            await call(far.check.remote())


@pytest.mark.parametrize(
    ("variable", "value", "cause"),
    [
        ("AWS_SECRET_ACCESS_KEY", "a-wrong-secret", "PermissionError"),
        ("AWS_ENDPOINT_URL", "http://127.0.0.1:9", "Could not connect|did not answer"),
    ],
)
async def test_a_store_that_cannot_be_used_is_bad_input(s3, monkeypatch, variable, value, cause):
    monkeypatch.setenv(variable, value)
    with pytest.raises(InputError, match=f"^cluster.store: the store {s3[1]} .*({cause})") as error:
        await check_store(s3[1])
    print(error.value)
    assert "a-wrong-secret" not in str(error.value) and "\n" not in str(error.value)
