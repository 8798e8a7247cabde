"""Records episodes as a run does, and replays them as the command does."""

import json

from envfarm import TaskSet
from envfarm.cli.shell_episode import prepare
from envfarm.config import RunConfig
from envfarm.controller.progress import Progress
from envfarm.controller.resuming import task_digest
from envfarm.episode import Group
from envfarm.runs.rows import Phase
from envfarm.runs.writer import RunWriter
from support import run_group

ID = "eval-00000-000"


def store(folder, task, episode, phase=Phase.EVAL, **settings):
    if not (folder / "tasks").exists():
        TaskSet([task]).save(folder / "tasks")
    defaults = {"tasks": str(folder / "tasks"), "policy": "noop", "farm": {"backend": "process"}}
    writer = RunWriter(folder / "run", RunConfig.model_validate(defaults | settings))
    group = Group(id=ID[:-4], task=task.name, episodes=[episode.model_copy(update={"id": ID})])
    writer.add_group(task, group, phase, None, task_digest(task))
    writer.finish("finished")
    return folder / "run"


async def record(farm, folder, task, policy, spec="noop", **settings):
    TaskSet([task]).save(folder / "tasks")
    [task] = TaskSet.load(folder / "tasks")
    [episode] = (await run_group(farm, task, policy, **settings)).episodes
    return store(folder, task, episode, policy=spec, **settings)


def edit(path, change):
    change(data := json.loads(path.read_text()))
    path.write_text(json.dumps(data))


def edit_call(run, turn, **fields):
    """Changes the record of a turn's first call."""
    transcript = run / f"transcripts/{ID}.json"
    edit(transcript, lambda data: data["turns"][turn]["tool_calls"][0].update(fields))


def replayed(run, turn=None, tasks=None, backend=None, assignments=()):
    return prepare(str(run), ID, turn, tasks, backend, assignments)(Progress())


async def seen(run, command, **options):
    async with replayed(run, **options) as vm:
        return (await vm.exec(command)).stdout.decode()
