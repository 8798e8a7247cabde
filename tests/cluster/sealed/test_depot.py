"""Real nodes with empty caches and no network, real VMs, and a real S3 server."""

import asyncio
import gc
import os
import pickle
import re
import secrets
import shutil
import subprocess
from collections import Counter
from contextlib import asynccontextmanager, closing
from pathlib import Path

import fsspec
import pytest

from cluster import seaweed
from cluster.depot_actors import Visitor
from cluster.nodes import Cluster
from cluster.watched import WatchedRun
from envfarm.cluster.depot import Depot
from envfarm.cluster.depot.depot import check_store
from envfarm.cluster.depot.manifest import Manifest, decode
from envfarm.cluster.session import call, connect
from envfarm.config import RunConfig
from envfarm.errors import FarmError, InputError
from envfarm.farm.images import get_image
from envfarm.farm.runtime import get_kernel
from envfarm.paths import home
from foreign.test_swe_runs import Repository, bench_row, without_an_image
from support import (
    ADD_TEST,
    ROOT,
    add_task,
    add_task_folder,
    read_rows,
    until,
    wait_for,
    write_files,
)
from trainer.tiny import save_model

pytestmark = pytest.mark.timeout(1500)

TOKEN = "head -c 12 /dev/urandom | base64 > /token"
SITE = """
setup = ["mkdir /srv/www", "echo hello > /srv/www/index.html", ": {unique}"]
services = [
    {{ name = "web", command = "python3 -m http.server -d /srv/www 80", ready = "{connect}" }},
]
graders = [
    {{ type = "cases", command = "bash get.sh", cases = [{{ expect = "hello" }}] }},
    {{ type = "cluster.watched:Held", folder = "{folder}", timeout = 900 }},
]
"""
CONNECT = "exec 3<>/dev/tcp/127.0.0.1/80"
BUILT = """
image = "Dockerfile"
graders = [{ type = "command", command = "read word </made && test $word = it" }]
"""
TRAINING = """
tasks = "add"
policy = "hf:./model"
group_size = 2
limits = { turns = 1, summaries = 0 }
sampling = { turn_tokens = 4, threads = 1 }
train = { steps = 2, groups_per_step = 1 }
cluster = { trainer = { far = 1 }, pools = [{ name = "far", resources = { far = 1 } }] }
"""


def bare_node(cluster, resources=None):
    """It has an empty cache, and none of the store's settings."""
    path = f"{os.environ['PYTHONPATH']}:{seaweed.CLIENT}"
    with pytest.MonkeyPatch.context() as patch:
        for name in seaweed.ENVIRONMENT:
            patch.delenv(name, raising=False)
        return cluster.start(resources, warm=False, PYTHONPATH=path)


def files_with(text, cluster, *others):
    """Among Ray's logs and the nodes' caches."""
    places = [cluster._sockets, *(node.home.parent for node in cluster.nodes), *others]
    search = ["grep", "-rlF", "--devices=skip", text, *places]
    return subprocess.run(search, capture_output=True, text=True).stdout.splitlines()


@pytest.fixture(scope="module")
def nodes():
    """A head and three more."""
    with closing(Cluster()) as cluster:
        yield [bare_node(cluster) for _ in range(4)]
        print(cluster.logs())


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with closing(seaweed.Seaweed(tmp_path_factory.mktemp("s3"))) as server:
        yield server


@pytest.fixture
def s3(server, monkeypatch):
    """The file system, and a new bucket's URL."""
    monkeypatch.syspath_prepend(seaweed.CLIENT)
    monkeypatch.setenv("PYTHONPATH", f"{os.environ['PYTHONPATH']}:{seaweed.CLIENT}")
    for name, value in seaweed.ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    files = fsspec.filesystem("s3", use_listings_cache=False)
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


def stored(s3, kind):
    """All but the parts. SeaweedFS also lists a folder that has been emptied."""
    files, url = s3
    found = files.find(f"{url}/v1/{kind}")
    return [path for path in found if f"/v1/{kind}/" in path and not path.endswith(".zst")]


def only_a_shell():
    """A Dockerfile and its files. It builds with no network."""
    libraries = re.findall(r"/\S+", subprocess.check_output(["ldd", "/bin/sh"], text=True))
    files = {f"root{path}": Path(path).read_bytes() for path in ("/bin/sh", *libraries)}
    return files | {"Dockerfile": "FROM scratch\nCOPY --chmod=755 root /\nRUN echo it >/made"}


def start_run(folder, cluster, s3, *flags):
    settings = [f"cluster.address={cluster.address}", f"cluster.store={s3[1]}", "errors.retries=0"]
    return WatchedRun(folder, cluster.address).start([*flags, *(f"--set={s}" for s in settings)])


def test_a_whole_run_on_two_nodes_through_s3(cluster, s3, tmp_path):
    ips = [bare_node(cluster).ip for _ in range(2)]
    tasks, unique = tmp_path / "tasks", secrets.token_hex()
    site = {
        "task.toml": SITE.format(unique=unique, connect=CONNECT, folder=tmp_path),
        "solution/get.sh": f"{CONNECT}\nprintf 'GET /\\r\\n\\r\\n' >&3\ncat <&3\n",
    }
    # One host is sent at most two, and is held in the first. So both need their snapshot.
    for name in ("a-site", "b-site", "c-site"):
        write_files(tasks / name, site | {"instruction.md": f"Fetch {name}."})
    add_task_folder(tasks / "pytest", 'graders = [{ type = "pytest" }]')
    write_files(tasks / "pytest", {"tests/test_calc.py": ADD_TEST})
    add_task_folder(tasks / "dockerfile", BUILT)
    write_files(tasks / "dockerfile", only_a_shell())
    shutil.copytree(ROOT / "examples/harbor/tasks/top-word", tasks / "harbor")

    flags = ["--tasks=tasks", "--policy=oracle", "--group-size=2", "--set=concurrency=2"]
    run = start_run(tmp_path, cluster, s3, *flags)
    wait_for(lambda: all(map(run.began_on, ips)) or run.process.poll() is not None, 900)
    run.let_go(*ips)
    run.process.wait(1200)
    run.ends_with(0)

    rewards = Counter((r["task"], r["reward"]) for r in read_rows(run.out / "episodes.jsonl"))
    assert rewards == {(task.name, 1): 2 for task in tasks.iterdir()}
    assert all(map(run.began_on, ips))
    assert len(re.findall("setting up task .-site", run.said)) == 1
    assert len(stored(s3, "kernels")) == 1 and len(stored(s3, "images")) == 2
    assert stored(s3, "runs") == []
    # Each snapshot that a node has is a build that the store has.
    labels = {decode(Manifest, s3[0].cat_file(path)).label for path in stored(s3, "snapshots")}
    for node in cluster.nodes:
        builds = {path.read_text() for path in node.home.glob("snapshots/*/.build")}
        assert len(builds) >= 2 and builds <= labels
    assert files_with(s3[1], cluster, tmp_path)
    assert not files_with(seaweed.SECRET, cluster, tmp_path)


def test_training_far_from_the_controller_through_s3(cluster, s3, tmp_path):
    _, far = bare_node(cluster), bare_node(cluster, {"far": 2})
    save_model(tmp_path / "model", "qwen3_moe", max_position_embeddings=16384)
    add_task_folder(tmp_path / "add")
    (tmp_path / "run.toml").write_text(TRAINING)
    run = start_run(tmp_path, cluster, s3, "run.toml")
    weights = f"{s3[1]}/v1/runs/*/weights/*"
    wait_for(lambda: s3[0].glob(weights) or run.process.poll() is not None, 900)
    assert run.process.poll() is None, run.said
    run.process.wait(900)
    run.ends_with(0)

    steps = read_rows(run.out / "metrics.jsonl")
    assert [row["step"] for row in steps] == [1, 2]
    assert max(row["mismatch_kl"] for row in steps) < 1e-5
    assert (run.out / "checkpoints/step-000002/model.safetensors").exists()
    assert len(stored(s3, "folders")) == len(list(far.home.glob("models/*/config.json"))) == 1
    assert stored(s3, "runs") == []
    assert not files_with(seaweed.SECRET, cluster, tmp_path)


async def test_a_local_cluster_copies_nothing(tmp_path):
    config = RunConfig(tasks="-", policy="oracle", cluster={"address": "local"})
    model = write_files(tmp_path / "model", {"weights": b"w"})
    async with connect(config.cluster) as session, Depot.open(session, config) as depot:
        await depot.send_runtime()
        shipment = await depot.send_task(add_task())
        host = session.spawn(Visitor, depot.address)
        own = (await get_image("python")).disk, (await get_kernel()).path
        assert await call(host.parts.remote(shipment)) == own
        assert (await call(host.solve.remote(shipment))).reward == 1
        assert await call(host.fetch.remote(await depot.send_folder(model))) == (model, b"w")
        assert depot.share_store(str(tmp_path)) == str(tmp_path)
        assert not list((home() / depot.address.marker).rglob("*.zst"))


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

        seen = await call(late.look.remote(shipment, "env; cat /proc/*/environ"))
        assert "PATH" in seen and seaweed.SECRET not in seen
        assert await call(late.variable.remote("AWS_SECRET_ACCESS_KEY")) == seaweed.SECRET
        assert seaweed.SECRET not in repr(depot.address) + repr(shipment)
    assert files_with(seaweed.SECRET, nodes[0].cluster) == []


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


async def test_a_swe_bench_row_works_by_the_controllers_image_map(nodes, tmp_path, monkeypatch):
    (root := tmp_path / "repository").mkdir()
    row = without_an_image(repository := Repository(root), tmp_path, bench_row(repository))
    task = row.model_copy(update={"image": "swebench/calc:latest"})
    write_files(tmp_path, {"images.toml": '[images]\n"swebench/*" = "python"'})
    monkeypatch.setenv("ENVFARM_IMAGE_MAP", str(tmp_path / "images.toml"))
    async with depot_with(nodes, None) as (depot, (_, host, *_)):
        shipment = await depot.send_task(task)
        (tmp_path / "images.toml").unlink()
        assert (await call(host.solve.remote(shipment))).reward == 1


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
        files, root = fsspec.url_to_fs(store, use_listings_cache=False)
        assert [path for path in files.find(root) if "/v1/runs/" in path] == []


async def test_a_folder_that_a_node_does_not_share_is_named(nodes, tmp_path):
    async with depot_with(nodes, str(tmp_path / "store")) as (_, (_, far, *_)):
        await call(far.check.remote())
        # What is left is all that an earlier run on that node would have left.
        shutil.rmtree(tmp_path / "store/v1/runs")
        with pytest.raises(FarmError, match="must be mounted at the same path on every node"):
            await call(far.check.remote())


async def test_a_store_that_is_dropped_logs_nothing(s3, caplog):
    await check_store(s3[1])
    for _ in range(3):
        gc.collect()
        await asyncio.sleep(0.5)
    assert caplog.text == ""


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
