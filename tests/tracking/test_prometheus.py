"""Toy runs that stop at a step to be scraped, by the client library's parser or by Prometheus."""

import asyncio
import http.client
import json
import re
import socket
import subprocess
from collections import Counter
from contextlib import AsyncExitStack, closing
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlencode

import pytest
import yaml
from filelock import FileLock
from prometheus_client.parser import text_string_to_metric_families

from envfarm.cluster.runner import ClusterStatus
from envfarm.config import RunConfig
from envfarm.controller.activity import Activity
from envfarm.controller.metrics import export
from envfarm.controller.progress import Progress
from envfarm.controller.site import Running
from envfarm.farm.farm import Census
from envfarm.runs.writer import RunWriter
from resume import toy
from support import CACHE, ROOT, wait_for

KEY = "a-key-for-these-tests"
PAGE = (ROOT / "docs/tracking.md").read_text()
STATUS = ClusterStatus(3, 1, 2, {"eu~1": 4, "eu~2#2": 2, "us#3": 3}, 5, 6, 70, 8, 0)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def get(port, path="/metrics", **headers):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request("GET", path, headers=headers)
        reply = connection.getresponse()
        return reply.status, reply.read().decode()


def samples(text):
    found = (each for family in text_string_to_metric_families(text) for each in family.samples)
    return {(each.name, *dict(sorted(each.labels.items())).values()): each.value for each in found}


def run_and_look(monkeypatch, port, look):
    """`look` is called in a thread, as step 4 is about to be taken."""
    step, seen = toy.Trainer.step, []

    async def pausing(self, groups):
        if self.version == 3:
            seen.append(await asyncio.to_thread(look))
        return await step(self, groups)

    monkeypatch.setattr(toy.Trainer, "step", pausing)
    assert toy.run("run.toml", "--set", f"tracking.prometheus_port={port}") == 0
    return seen[0]


@pytest.fixture
async def on_a_cluster(tmp_path):
    """The port of a controller with these counts."""
    pools = [{"name": name} for name in ("eu", "us", "ásia")]
    config = RunConfig.model_validate(
        {"tasks": "-", "policy": "-", "tracking": {"prometheus_port": (port := free_port())}}
        | {"cluster": {"address": "local", "pools": pools}}
    )
    progress = Progress(census=lambda: Census(1, 2, 3, 4, 5), cluster=lambda: STATUS)
    writer = RunWriter(tmp_path / "cluster", config)
    async with AsyncExitStack() as stack:
        await export(Running(SimpleNamespace(config=config), writer, progress, Activity(), stack))
        writer.add_metrics({"step": 4, "step_seconds": 1, "staleness_max": 1, "mismatch_kl": 0.1})
        yield port
    writer.let_go()


def test_a_scrape_agrees_with_the_run_directory(here, monkeypatch, capsys):
    Path("broken").write_text("train-00002-0000-001")
    port = free_port()
    (status, text), rows = run_and_look(
        monkeypatch, port, lambda: (get(port), toy.whole_rows("episodes.jsonl"))
    )
    assert status == 200
    found, counts = samples(text), Counter((row["phase"], row["status"]) for row in rows)
    assert counts["train", "error"] == 1
    for phase in ("train", "heldout"):
        for ending in ("finished", "truncated", "error"):
            assert found["envfarm_episodes_total", phase, ending] == counts[phase, ending]
        rewards = [r["reward"] for r in rows if r["phase"] == phase and r["reward"] is not None]
        assert found["envfarm_reward_sum", phase] == sum(rewards) > 0
        assert found["envfarm_reward_count", phase] == len(rewards)
        assert found["envfarm_reward_bucket", "0.0", phase] == rewards.count(0)
    assert found["envfarm_step",] == 3
    assert ("envfarm_hosts", "working") not in found
    assert f"metrics: http://127.0.0.1:{port}/metrics" in capsys.readouterr().err
    with pytest.raises(ConnectionRefusedError):
        get(port)


async def test_a_clusters_counts_have_one_series_a_pool(on_a_cluster):
    found = samples((await asyncio.to_thread(get, on_a_cluster))[1])

    def series(name):
        return {"".join(key[1:]): value for key, value in found.items() if key[0] == name}

    assert series("envfarm_vms") == {"running": 1, "parked": 2, "hibernated": 3, "spare": 4}
    assert series("envfarm_hosts") == {"working": 3, "draining": 1}
    assert series("envfarm_groups") == {"running": 5, "waiting": 6}
    assert (found["envfarm_hosts_lost_total",], found["envfarm_group_reruns_total",]) == (2, 8)
    assert series("envfarm_pool_copies") == {"eu": 2, "us": 1, "ásia": 0}
    assert series("envfarm_pool_version") == {"eu": 2, "us": 3}
    names = {re.sub("_(bucket|sum|count)$", "", key[0]) for key in found}
    assert names == set(re.findall(r"^\| `(envfarm_\w+)`", PAGE, re.MULTILINE))


async def test_without_a_key_only_this_machines_programs_are_answered(on_a_cluster):
    def statuses():
        others = [{"Host": "site.invalid"}, {"Origin": "null"}]
        return [get(on_a_cluster, **headers)[0] for headers in others], get(on_a_cluster, "/")[0]

    assert await asyncio.to_thread(statuses) == ([403, 403], 404)


def test_a_key_is_asked_for_and_never_stored(here, monkeypatch):
    monkeypatch.setenv("ENVFARM_METRICS_KEY", KEY)
    port, tries = free_port(), [{}, *({"Authorization": f"Bearer {k}"} for k in ("wrong", KEY))]
    statuses = run_and_look(monkeypatch, port, lambda: [get(port, **each)[0] for each in tries])
    assert statuses == [401, 401, 200]
    assert KEY not in Path("out/run.json").read_text()


@pytest.mark.parametrize(
    ("host", "message"),
    [
        ("127.0.0.1", r"tracking.prometheus_port: cannot listen on .* address already in use"),
        ("0.0.0.0", r"tracking.prometheus_host: '0.0.0.0' is not loopback, .* ENVFARM_METRICS_KEY"),
    ],
)
def test_bad_input_leaves_no_run(here, capsys, host, message):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        keys = [f"prometheus_port={taken.getsockname()[1]}", f"prometheus_host={host}"]
        assert toy.run("run.toml", *(f"--set=tracking.{key}" for key in keys)) == 2
    assert re.search(message, capsys.readouterr().err)
    assert not Path("out").exists()


def debians_prometheus():
    """Unpacked and not installed, which would start a service. conda-forge's has no promtool."""
    (folder := CACHE / "prometheus").mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        if not (folder / "root").exists():
            subprocess.run(["apt-get", "download", "prometheus"], cwd=folder, check=True)
            [package] = folder.glob("*.deb")
            subprocess.run(["dpkg-deb", "-x", package, folder / "partial"], check=True)
            (folder / "partial").rename(folder / "root")
    return folder / "root/usr/bin"


@pytest.mark.slow
async def test_promtool_finds_no_fault(on_a_cluster):
    text = (await asyncio.to_thread(get, on_a_cluster))[1]
    command = [debians_prometheus() / "promtool", "check", "metrics"]
    result = subprocess.run(command, input=text, capture_output=True, text=True)
    assert (result.returncode, result.stdout + result.stderr) == (0, "")


@pytest.mark.slow
def test_prometheus_scrapes_a_run_and_answers_the_manuals_queries(here, monkeypatch):
    monkeypatch.setenv("ENVFARM_METRICS_KEY", KEY)
    Path("key").write_text(KEY)
    Path("broken").write_text("train-0000[13]-0000-001")
    port, own = free_port(), free_port()
    settings = yaml.safe_load(re.search(r"```yaml\n(.*?)```", PAGE, re.DOTALL)[1])
    [job] = settings["scrape_configs"]
    job["authorization"]["credentials_file"] = str(here / "key")
    job |= {"static_configs": [{"targets": [f"127.0.0.1:{port}"]}], "scrape_interval": "200ms"}
    Path("prometheus.yml").write_text(yaml.dump(settings))

    def ask(query):
        try:
            status, text = get(own, f"/api/v1/query?{urlencode({'query': query})}")
        except ConnectionError:
            return []
        assert status in (200, 503), text
        found = json.loads(text)["data"]["result"] if status == 200 else []
        return sorted(float(each["value"][1]) for each in found)

    async def opening(self):
        """The run is scraped before it has done anything, so that `rate` misses nothing."""
        self._running.progress.cluster = lambda: STATUS
        await asyncio.to_thread(wait_for, lambda: ask("envfarm_hosts"))

    def look():
        wait_for(lambda: ask("envfarm_step") == [3])
        queries = re.findall(r"^\| [A-Z][^|]*\| `(.*envfarm_.*)` \|$", PAGE, re.MULTILINE)
        return list(map(ask, queries)), toy.whole_rows("episodes.jsonl")

    monkeypatch.setattr(toy.site.OneHost, "open", opening)
    command = [debians_prometheus() / "prometheus", "--config.file=prometheus.yml"]
    command += [f"--web.listen-address=127.0.0.1:{own}", f"--storage.tsdb.path={here / 'data'}"]
    with subprocess.Popen(command) as server:
        try:
            (errors, rewards, lags), rows = run_and_look(monkeypatch, port, look)
        finally:
            server.kill()
    assert errors == [pytest.approx(2 / len(rows))]
    scored = [row for row in rows if row["reward"] is not None]
    phases = ([r["reward"] for r in scored if r["phase"] == p] for p in ("train", "heldout"))
    assert rewards == pytest.approx(sorted(sum(each) / len(each) for each in phases))
    assert lags == [0, 1]
