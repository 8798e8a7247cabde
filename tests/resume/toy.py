"""`envfarm run` with no VM and no torch, and a way to kill it at any change that it makes to disk.

The weights are a hash of all that was trained on, in order, and rewards depend on the weights. So a
group that is skipped, repeated or altered changes everything after it.
"""

import asyncio
import hashlib
import itertools
import json
import logging
import os
import shutil
import signal
import sys
from contextlib import contextmanager
from pathlib import Path
from random import Random
from unittest import mock

from envfarm.cli import main
from envfarm.controller import site
from envfarm.episode import Episode, Group, Routes, Segment, Status
from envfarm.policy.protocol import Feed
from envfarm.policy.scripted import NoopPolicy

EVALUATION = """tasks = "tasks.jsonl"
policy = "resume.toy:Policy:model"
out = "out"
group_size = 3
farm.backend = "process"
"""
TRAINING = f"""{EVALUATION}
heldout = {{ tasks = "heldout.jsonl", every = 3 }}
[train]
trainer = "resume.toy:Trainer"
steps = 5
groups_per_step = 2
spare_groups = 1
max_staleness = 0
checkpoint_every = 2
kl_penalty = 0.5
"""


def write_tasks(file, count, grader="cases"):
    graders = [{"type": grader, "function": "a:b", "cases": [{"args": [], "expect": 1}]}]
    names = (f"{Path(file).name[0]}{number}" for number in range(count))
    rows = ({"name": name, "instruction": f"Do {name}.", "graders": graders} for name in names)
    Path(file).write_text("\n".join(map(json.dumps, rows)))


def lay_out(folder, config):
    (folder / "model").mkdir(parents=True)
    (folder / "model/model.bin").write_text("start")
    write_tasks(folder / "tasks.jsonl", 5)
    write_tasks(folder / "heldout.jsonl", 2)
    (folder / "run.toml").write_text(config)


class Policy(NoopPolicy):
    def __init__(self, argument, sampling):
        self.model, self.weights, self.version = argument, "start", 0

    def feed(self):
        return Feed("float32")

    async def load_weights(self, store, version):
        self.weights, self.version = Path(store, str(version)).read_text(), version


class Trainer:
    def __init__(self, setup):
        self.store, self.version = Path(setup.store), setup.version
        self.weights = Path(setup.checkpoint or setup.model, "model.bin").read_text()
        assert not list(self.store.iterdir())

    async def open(self):
        pass

    close = open

    async def publish(self, feed):
        (self.store / str(self.version)).write_text(self.weights)

    async def reference_kl(self, rollouts):
        return [segment.logprobs[1] for [segment] in rollouts]

    async def step(self, groups):
        seen = self.weights + ascii([group.model_dump() for group in groups])
        self.weights, self.version = hashlib.sha256(seen.encode()).hexdigest(), self.version + 1
        await self.publish(None)
        return {"mismatch_kl": 0.0}

    async def save(self, directory):
        directory.mkdir()
        for name in ("model.bin", "optimizer.bin"):
            (directory / name).write_text(self.weights)


class Runner:
    """Logs its episodes in `ran`. Those that a pattern in the file `broken` matches are errors."""

    def __init__(self, farm, policy, config, *_):
        self.policy, self.capacity = policy, config.concurrency

    async def run_group(self, request):
        ids = request.episode_ids
        with open("ran", "a") as log:
            log.write("".join(f"{id_}\n" for id_ in ids))
        await asyncio.sleep(0)
        episodes = [self._episode(id_, request.task.name) for id_ in ids]
        return Group(id=request.id, task=request.task.name, episodes=episodes)

    def _episode(self, id_, task):
        broken = Path("broken").read_text().split() if Path("broken").exists() else []
        if any(map(Path(id_).match, broken)):
            return Episode(id=id_, task=task, status=Status.ERROR, error="down \udcff")
        random = Random(f"{id_} {task} {self.policy.weights}")
        segment = Segment(
            token_ids=[1, 2],
            loss_mask=[False, True],
            logprobs=[0, -random.random()],
            versions=[-1, self.policy.version],
            routes=Routes(layers=1, top_k=3, data=random.randbytes(6)),
        )
        reward = float(random.random() < 0.7)
        rewards = {"reward": reward, "training_reward": reward}
        return Episode(id=id_, task=task, status=Status.FINISHED, segments=[segment], **rewards)


def run(*arguments):
    """The exit status."""
    with (
        mock.patch.object(site, "GroupRunner", Runner),
        mock.patch.object(site.OneHost, "open_farm", mock.AsyncMock()),
        mock.patch.object(sys, "argv", ["envfarm", "run", *map(str, arguments)]),
        mock.patch("os.fsync"),
        # pytest would keep the logged surrogate, which xdist cannot send.
        mock.patch.object(logging.getLogger("envfarm"), "propagate", False),
    ):
        try:
            main()
        except SystemExit as end:
            return end.code


def run_until_killed(changes, random):
    """Whether it was killed, at that change to the disk. A write to a file is cut anywhere."""
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, -signal.SIGKILL)
        return bool(status)
    left, written = itertools.count(changes, -1), []

    def watch(event, arguments):
        is_write = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if not (is_write or event in ("os.mkdir", "os.rename", "os.remove", "os.rmdir")):
            return
        if next(left) == 0:
            for path, before in written:
                if os.path.isfile(path):
                    os.truncate(path, random.randint(*sorted((before, os.path.getsize(path)))))
            os.kill(os.getpid(), signal.SIGKILL)
        path, written[:] = arguments[0], []
        if is_write and "/out/" in str(path) and not arguments[2] & os.O_RDWR:
            is_kept = arguments[2] & os.O_APPEND and os.path.exists(path)
            written.append((path, os.path.getsize(path) if is_kept else 0))

    try:
        sys.addaudithook(watch)
        os._exit(run("run.toml", "--resume"))
    finally:
        os._exit(1)


def whole_rows(name):
    path = Path("out", name)
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


def state():
    """All of a run that timing has no part in."""
    out = Path("out")
    timed = ("run.json", "episodes.jsonl", "metrics.jsonl")
    kept = ("step", "reward_mean", "episodes", "replaced_groups", "passed_over")
    return {
        "files": {
            str(path): path.is_file() and path.name not in timed and path.read_bytes()
            for path in out.rglob("*")
        },
        "episodes": sorted(whole_rows("episodes.jsonl"), key=lambda row: row["id"]),
        "metrics": [[row[key] for key in kept] for row in whole_rows("metrics.jsonl")],
        "status": json.loads((out / "run.json").read_text())["status"],
    }


@contextmanager
def running_nothing_twice():
    recorded = whole_rows("episodes.jsonl")
    Path("ran").write_text("")
    yield
    assert whole_rows("episodes.jsonl")[: len(recorded)] == recorded
    assert not {row["id"] for row in recorded} & set(Path("ran").read_text().split())
    for checkpoint in Path("out/checkpoints").glob("*"):
        assert [len(path.read_text()) for path in checkpoint.iterdir()] == [64, 64]


def sweep(stride):
    """Kills a run at each `stride`th change, kills its resume too, and then lets it finish."""
    assert run("run.toml") == 0
    unbroken, random = state(), Random(0)
    for changes in itertools.count(0, stride):
        shutil.rmtree("out")
        with running_nothing_twice():
            if not run_until_killed(changes, random):
                break
        with running_nothing_twice():
            run_until_killed(random.randrange(40), random)
        with running_nothing_twice():
            assert run("run.toml", "--resume") == 0
        assert state() == unbroken, changes
    return changes


if __name__ == "__main__":
    print(sweep(int(sys.argv[1])))
