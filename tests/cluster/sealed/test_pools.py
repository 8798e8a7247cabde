"""Whole runs whose policy is in pools on real Ray nodes, with real samplers and a real trainer."""

import asyncio
import json
import os
import signal
from collections import Counter
from itertools import compress

import pytest
import torch

import envfarm
from agents.puppets import PROGRAM
from cluster.inside_pools import bytes_of, get, inside, pid, put, watch, weights
from engines.standin import StandIn
from engines.test_cli import GRADER
from envfarm.cluster.pools.crew import Crew
from envfarm.cluster.remote_host import RemoteHost
from envfarm_trainer import models
from support import add_task_folder, read_rows, until
from trainer.tiny import save_model

pytestmark = [pytest.mark.timeout(1500), pytest.mark.usefixtures("farm")]

BOUND = 2


@pytest.fixture
def config(tmp_path):
    model = save_model(tmp_path / "model", "qwen3_moe", max_position_embeddings=10_000)
    add_task_folder(tmp_path / "task", '[[graders]]\ntype = "odd.py:Odd"\n')
    (tmp_path / "task/odd.py").write_text(GRADER)
    return {
        "tasks": str(tmp_path / "task"),
        "policy": f"hf:{model}",
        "out": str(tmp_path / "out"),
        "group_size": 2,
        "errors": {"budget": 0, "retries": 0},
        "limits": {"turns": 2, "summaries": 0},
        "harness": {"tools": ["submit"]},
        "sampling": {"turn_tokens": 4, "threads": 1},
        "train": {"learning_rate": 0.01, "max_mismatch_kl": 1e9, "threads": 1},
    }


def after_each_version(monkeypatch, hook):
    announce = Crew.announce

    async def announce_and_act(crew, store, version):
        await announce(crew, store, version)
        await hook({keeper.seat.name: keeper for keeper in crew.keepers}, version)

    monkeypatch.setattr(Crew, "announce", announce_and_act)


async def all_at(version, *keepers):
    await until(lambda: all(keeper.version == version for keeper in keepers), seconds=600)


def sampled_versions(out, row):
    segments = json.loads((out / f"transcripts/{row['id']}.json").read_text())["segments"]
    return {v for each in segments for v in compress(each["versions"], each["loss_mask"])}


def test_four_pools_end_with_the_same_bits(cluster, config, tmp_path, monkeypatch):
    cut, mended, steps = 1, 10, 15
    cluster.start({"vms": 1}), cluster.start({"region": 4})
    pools = [{"name": name, "resources": {"region": 1}} for name in ("a", "b", "slow", "far")]
    config["cluster"] = {"address": cluster.address, "hosts": {"vms": 1}, "pools": pools}
    config["train"] |= {"steps": steps, "groups_per_step": 4, "max_staleness": BOUND}
    config["train"]["weights"] = {"full_every": 3}
    add_task_folder(tmp_path / "unseen", '[[graders]]\ntype = "../task/odd.py:Odd"\n')
    (tmp_path / "unseen/instruction.md").write_text("Mend it.")
    config["heldout"] = {"tasks": str(tmp_path / "unseen"), "every": 5, "group_size": 2}
    seen, lags, given, run_group = {}, Counter(), [], RemoteHost.run_group

    async def note(host, request, pool):
        given.append((pool.name, request.version, seen.get("is_mended", False)))
        return await run_group(host, request, pool)

    async def act(keepers, version):
        far = keepers["far"]
        if version in (0, cut, steps):
            await all_at(version, *keepers.values())
        if version == 0:
            for keeper in keepers.values():
                await inside(keeper, watch)
            await inside(keepers["slow"], put, "delay", 5)
            seen["first"] = await inside(far, weights)
        for name, keeper in keepers.items():
            lags[name] = max(lags[name], version - keeper.version)
        if version == cut:
            await inside(far, put, "is_cut_off", True)
        if version == mended:
            assert far.version == cut and not list(tmp_path.glob(f"out/weights/00000{cut + 1}.*"))
            seen["met while cut off"] = await inside(far, get, "met")
            await inside(far, put, "is_cut_off", False)
            await all_at(version, far)
            seen["is_mended"] = True
        if version == steps:
            # The last held-out group comes after this, when no pool is asked what it met.
            seen["given"] = [(needs, late) for pool, needs, late in given if pool == "far"]
            for name, keeper in keepers.items():
                asked = [(weights,), (get, "met"), (get, "read")]
                seen[name] = [await inside(keeper, *each) for each in asked]
                assert keeper.restarts == 0

    monkeypatch.setattr(RemoteHost, "run_group", note)
    after_each_version(monkeypatch, act)
    out = envfarm.run(config).path

    [checkpoint] = (out / "checkpoints").glob(f"*{steps}")
    trainers = bytes_of(models.load_model(str(checkpoint), torch.device("cpu")))
    assert all(seen[pool["name"]][0] == trainers for pool in pools)
    assert all(trainers[name] != seen["first"][name] for name in trainers)

    # What the pool itself saw agrees with what the controller sent: two rollouts a group.
    before = [needs for needs, is_mended in seen["given"] if not is_mended]
    after = [needs for needs, is_mended in seen["given"] if is_mended]
    _, met, read = seen["far"]
    assert before and max(before) <= cut and len(seen["met while cut off"]) == 2 * len(before)
    assert after and len(met) == 2 * len(before + after) and min(met[2 * len(before) :]) >= mended
    assert any(name.endswith(".full") for name in read) and f"{cut + 1:06}.delta" not in read
    assert lags["far"] == mended - cut and lags["slow"] > 1

    rows = read_rows(out / "episodes.jsonl")
    assert all(row["reward"] is not None for row in rows)
    for row in rows:
        versions = sampled_versions(out, row)
        if row["phase"] == "heldout":
            assert versions == {row["step"]}
        else:
            assert row["step"] - 1 - BOUND <= min(versions) and max(versions) < row["step"]
    size = sum(map(len, trainers.values()))
    print(f"\n{len(trainers)} tensors, {size} bytes; {len(rows)} episodes; most lag: {dict(lags)}")
    print("groups:", Counter(pool for pool, *_ in given), "far:", before, after, "read:", read)
    print("staleness:", [row["staleness_max"] for row in read_rows(out / "metrics.jsonl")])


def test_a_pool_is_replaced_when_it_dies_or_freezes(cluster, config, monkeypatch):
    cluster.start({"vms": 1})
    node = cluster.start({"region": 1})
    pools = [{"name": "eu", "resources": {"region": 1}}]
    config["cluster"] = {"address": cluster.address, "hosts": {"vms": 1}, "pools": pools}
    config["cluster"]["lease_seconds"] = 30
    config["train"] |= {"steps": 4, "groups_per_step": 2, "max_staleness": 0}
    keepers, given, run_group = {}, [], RemoteHost.run_group

    async def remember(found, version):
        keepers.update(found)

    async def break_the_pool(host, request, pool):
        given.append((request.id, pool.name))
        if len(given) == 3:
            os.kill(await inside(keepers["eu"], pid), signal.SIGKILL)
        if (request.due, pool.name) == (3, "eu#2"):
            node.freeze("ray::PoolActor")
        if (request.due, pool.name) == (4, "eu#3") and len(cluster.nodes) == 2:
            node.kill()
            cluster.start({"region": 1})
        return await run_group(host, request, pool)

    monkeypatch.setattr(RemoteHost, "run_group", break_the_pool)
    after_each_version(monkeypatch, remember)
    out = envfarm.run(config).path

    rows = read_rows(out / "episodes.jsonl")
    assert len(rows) == len({row["id"] for row in rows}) == 16 and len(given) >= 8 + 3
    assert all(sampled_versions(out, row) == {row["step"] - 1} for row in rows)
    assert given[-1][1] == "eu#4"
    assert all(row["mismatch_kl"] < 1e-6 for row in read_rows(out / "metrics.jsonl"))


def test_summaries_and_agent_programs_are_trained_from_a_pool(cluster, config, tmp_path):
    cluster.start({"vms": 1}), cluster.start({"region": 1})
    grader = '[[graders]]\ntype = "../../task/odd.py:Odd"\n'
    add_task_folder(tmp_path / "tasks/ours", grader)
    add_task_folder(tmp_path / "tasks/theirs", 'agent.command = "python3 agent.py"\n' + grader)
    (tmp_path / "tasks/theirs/workspace/agent.py").write_text(PROGRAM)
    pools = [{"name": "eu", "resources": {"region": 1}}]
    config["tasks"] = str(tmp_path / "tasks")
    config["cluster"] = {"address": cluster.address, "hosts": {"vms": 1}, "pools": pools}
    config["limits"] = {"turns": 4, "tokens": 160, "summary_tokens": 6}
    config["harness"] |= {"summary_prompt": "Sum up."}
    config["train"] |= {"steps": 2, "groups_per_step": 2, "max_staleness": 0}
    out = envfarm.run(config).path

    rows = read_rows(out / "episodes.jsonl")
    assert Counter(row["task"] for row in rows) == {"ours": 4, "theirs": 4}
    for row in rows:
        episode = json.loads((out / f"transcripts/{row['id']}.json").read_text())
        turns, segments = episode["turns"], episode["segments"]
        sampled = sum(sum(segment["loss_mask"]) for segment in segments)
        assert sampled == sum(turn["sampled_tokens"] for turn in turns) and len(turns) > 1
        assert sampled_versions(out, row) == {row["step"] - 1}
        if row["task"] == "ours":
            assert len(segments) == 1 + sum(turn["is_summary"] for turn in turns) > 1
    metrics = read_rows(out / "metrics.jsonl")
    assert all(row["mismatch_kl"] < 1e-6 < row["grad_norm"] for row in metrics)


async def test_engines_in_two_regions_pass_their_canary(cluster, config, tmp_path, monkeypatch):
    cluster.start({"vms": 1}), cluster.start({"region": 2})
    monkeypatch.setenv("ENGINE_KEY", "the-engines-secret")
    settings = {"key": "the-engines-secret", "context": 10_000}
    engines = [
        await StandIn(str(tmp_path / "model"), dialect, **settings).start()
        for dialect in ("vllm", "sglang")
    ]
    specs = [f"{engine.dialect}:{engine.url}" for engine in engines]
    pools = [{"name": s[:4], "resources": {"region": 1}, "policy": s} for s in specs]
    config["policy"] = specs[0]
    config["cluster"] = {"address": cluster.address, "hosts": {"vms": 1}, "pools": pools}
    config["sampling"]["engine"] = {"api_key_env": "ENGINE_KEY", "canary_tokens": 16}
    config["train"] |= {"steps": 3, "groups_per_step": 2, "max_staleness": 0}
    after_each_version(monkeypatch, lambda found, version: all_at(version, *found.values()))
    try:
        out = (await asyncio.to_thread(envfarm.run, config)).path
    finally:
        for engine in engines:
            await engine.stop()

    rows = read_rows(out / "metrics.jsonl")
    assert all(row["engines"] == 2 and 0 < row["canary_gap"] < 1e-3 for row in rows)
    assert all(row["mismatch_kl"] < 1e-6 < row["grad_norm"] for row in rows)
    assert [engine.loads for engine in engines] == [4, 4]
