"""A group that a host has packed is written and trained on as any other."""

import pickle

from benchmarks.simulation import episodes
from envfarm.config import RunConfig
from envfarm.controller.group import GroupRequest
from envfarm.runs.packing import pack, rewards_of, unpack_all
from envfarm.runs.reader import read_episode
from envfarm.runs.writer import RunWriter

_, TASK = episodes.task(0)
REQUEST = GroupRequest(id="train-00001-0000", task=TASK, size=3)
GROUP = pickle.loads(episodes.answer(REQUEST, version=0, tokens=20, packs=False))


async def written(run, group):
    writer = RunWriter(run, RunConfig(tasks="-", policy="-", group_size=3))
    await writer.add_training_group(TASK, group, 1, None)
    writer.finish("finished")
    files = (path for path in run.rglob("*") if path.is_file() and path.name != "run.json")
    return {path.relative_to(run): path.read_bytes() for path in files}


async def test_packing_changes_no_file(tmp_path):
    packed = await written(tmp_path / "packed", pack(TASK, GROUP))
    assert packed == await written(tmp_path / "plain", GROUP)
    for episode in GROUP.episodes:
        assert read_episode(tmp_path / "packed", episode.id, with_tokens=True).episode == episode


async def test_a_recorded_group_keeps_all_that_its_step_needs():
    kept = pack(TASK, GROUP).recorded()
    assert rewards_of(kept) == rewards_of(GROUP) == (0, 1, 0)
    assert await unpack_all([kept, GROUP]) == [GROUP, GROUP]
