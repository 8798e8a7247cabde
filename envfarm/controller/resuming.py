"""Checks that a resumed run has the tasks, agent and starting model that it had before."""

import asyncio
import os
import threading
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from envfarm.config.harness import AgentProgram
from envfarm.controller.intake import CheckedShelf, wait_for
from envfarm.errors import InputError
from envfarm.farm.images import content_digest
from envfarm.formats.shelves import Chain
from envfarm.formats.twins import problem_digest
from envfarm.image_names import local_path
from envfarm.policy.protocol import Policy, TrainablePolicy
from envfarm.runs.ledger import Ledger
from envfarm.runs.origin import checksums, model_files
from envfarm.runs.rows import Phase
from envfarm.runs.writer import RunWriter
from envfarm.task import Task

_DIGEST_CHARS = 16
_TASKS_A_TURN = 32


def task_digest(task: Task) -> str | None:
    # A recipe or a plugin that is deleted during a run must not cost the run its episodes.
    with suppress(InputError):
        return problem_digest(task)[:_DIGEST_CHARS]
    return None


async def check_evaluated(ledger: Ledger, shelves: Sequence[CheckedShelf], phase: Phase) -> None:
    """An evaluation's groups are numbered as its tasks are. Training's are checked in the loop."""
    places: defaultdict[int, list[str]] = defaultdict(list)
    for group, record in ledger.groups.items():
        if record.phase is phase:
            places[int(group.rpartition("-")[2])].append(group)
    tasks = Chain(shelves)
    for number in sorted(places):
        groups = places.pop(number)
        if not await wait_for(tasks, number):
            name = ledger.groups[groups[0]].task
            ledger.refuse(f"group {groups[0]} was of task '{name}', and no task is in its place")
        _, task = tasks.get(number)
        digest = task_digest(task)
        for group in groups:
            ledger.check_task(group, task.name, digest)
        if number % _TASKS_A_TURN == 0:
            await asyncio.sleep(0)


async def check_heldout(writer: RunWriter, shelves: Sequence[CheckedShelf]) -> None:
    await check_evaluated(writer.ledger, shelves, Phase.HELDOUT)
    # Once there is a checkpoint, the first evaluation is whole and cannot be added to.
    if writer.checkpoints.newest():
        records = writer.ledger.groups.values()
        size = sum(record.phase is Phase.HELDOUT and record.step == 0 for record in records)
        if await wait_for(tasks := Chain(shelves), size):
            name = tasks.get(size)[1].name
            writer.ledger.refuse(f"held-out task '{name}' is new, so scores would not compare")


def check_agent(writer: RunWriter, agent: AgentProgram | None) -> None:
    """The config holds only the image's path. A task's own agent is part of its digest."""
    if agent and agent.image and local_path(agent.image):
        digest = content_digest(agent.image)
        if writer.ledger.episodes and writer.earlier.agent_image not in (None, digest):
            writer.ledger.refuse(f"harness.agent.image: {agent.image} has changed")
        writer.note(agent_image=digest)


class OriginCheck:
    """Records the files that the policy starts from, and compares them with an earlier record."""

    def __init__(self, writer: RunWriter, spec: str | None, policy: Policy) -> None:
        self._writer = writer
        self._policy = policy
        kind, _, argument = (spec or "").partition(":")
        self._script = Path(argument).expanduser() if kind == "script" else None
        self._title = f"the policy {spec}" if spec else "the mid-trained model"
        # With no episode, nothing rests on the old files.
        self._old = writer.earlier.origin if writer.ledger.episodes else {}
        self._known = dict(self._old)

    async def run(self) -> None:
        """Quick when it is run again, as only new files are read."""
        stop = threading.Event()
        try:
            found = await asyncio.to_thread(lambda: checksums(self._files(), self._known, stop))
        finally:
            stop.set()
        old = self._old
        changed = {name for name in old.keys() & found.keys() if old[name].crc != found[name].crc}
        if old and self._model and os.path.isdir(self._model):
            changed |= old.keys() ^ found.keys()
        if changed:
            files = ", ".join(sorted(changed))
            self._writer.ledger.refuse(f"{self._title} is not what it started from: see {files}")
        if found:
            self._known = old | found
            self._writer.note(origin={name: c.model_dump() for name, c in self._known.items()})

    @property
    def _model(self) -> str | None:
        return self._policy.model if isinstance(self._policy, TrainablePolicy) else None

    def _files(self) -> list[Path]:
        if self._model:
            return model_files(self._model)
        return [self._script] if self._script and self._script.is_file() else []
