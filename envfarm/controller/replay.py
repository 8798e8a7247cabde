"""Rebuilds an episode's VM by making its recorded calls again, with the run's own tools."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from itertools import groupby
from pathlib import Path

from envfarm.config import RunConfig
from envfarm.controller.progress import Progress, Stage
from envfarm.controller.replay_calls import Difference, Step, compare, loss_of, steps_of
from envfarm.controller.replay_models import RecordedModels
from envfarm.controller.replay_record import find_row, find_task, is_an_authors
from envfarm.controller.replay_workspace import Drift, reconcile
from envfarm.controller.resuming import task_digest
from envfarm.episode import Stop
from envfarm.errors import GuestError, HarnessError, InputError, ModelError
from envfarm.farm.context import WHOLE_MACHINE
from envfarm.farm.farm import Farm
from envfarm.farm.images import check_image
from envfarm.farm.trees import watch_workspace
from envfarm.farm.vm import VM
from envfarm.harness.setup import Harness
from envfarm.harness.tool_set import BUILT_IN
from envfarm.harness.toolbox import refused
from envfarm.inputs import naming
from envfarm.runs.reader import read_episode, read_facts
from envfarm.runs.start import Start

_log = logging.getLogger(__name__)

_LONGEST_PAUSE_SECONDS = 5.0
_LEAST_SECONDS = 0.01


class Replay:
    """Of the turns before `turn`, or of all. Making one reads and checks all of its input."""

    def __init__(self, run: Path, config: RunConfig, episode_id: str, turn: int | None) -> None:
        sizes = config.farm.model_dump(include={"vm_memory_mib", "vm_disk_mib"})
        self._farm = Farm(config.farm.backend, warm=0, **sizes)
        facts = read_facts(run)
        self._row = find_row(run, facts, episode_id)
        stored = read_episode(run, episode_id)
        self.episode, self._start = stored.episode, stored.start
        self.turn = self._checked(turn)
        place, self.task = find_task(config, self._row)
        self._models = RecordedModels(config.models, self.episode.submission)
        harness = Harness(config.harness, self._models)
        with naming(place):
            check_image(self.task.image)
            self._toolbox = harness.toolbox(self.task)
        self._seconds = self.task.time_limit or config.limits.seconds
        steps = (
            () if self.episode.agent else steps_of(self.episode, is_an_authors(facts, self._row))
        )
        self.steps = [step for step in steps if step.turn < self.turn]
        self.differences: list[Difference] = []
        self.drift: Drift | None = None
        """None if the workspace was not compared with the submission."""

    @property
    def is_whole(self) -> bool:
        return self.turn == len(self.episode.turns)

    def _checked(self, turn: int | None) -> int:
        episode, count = self.episode, len(self.episode.turns)
        turn = count if turn is None else turn
        if not 0 <= turn <= count:
            raise InputError(
                f"--turn: should be from 0, the start of {episode.id}, to {count}, its end"
                f" (got {turn})"
            )
        if episode.agent:
            if 0 < turn < count:
                raise InputError(
                    f"--turn: {episode.id} was run by an agent program, so only its start and its"
                    f" submission are known; pass 0 or {count} (got {turn})"
                )
        elif (loss := loss_of(episode)) and turn > loss[0]:
            raise InputError(
                f"{episode.id}: its VM was wrecked in turn {loss[0]}: {loss[1][:200]};"
                f" pass --turn {loss[0]} for the VM just before"
            )
        return turn

    def caveats(self) -> Iterator[str]:
        """What is known, before anything runs, to set this VM apart from the episode's."""
        episode = self.episode
        if part := self._start.what_changed(Start.of(self.task)):
            yield f"the task's {part} has changed since the run, so the VM starts otherwise"
        elif self._row.task_digest not in (None, task_digest(self.task)):
            yield "the task has changed since the run, but not its workspace, image or set-up"
        if episode.agent and self.is_whole:
            has_files = episode.stop and not episode.forfeit
            yield (
                "an agent program ran this episode, and is not run again: this is the fresh machine"
                + (" plus the submitted files" if has_files else ", as nothing was submitted")
            )
        elif self.is_whole and episode.stop is None:
            yield (
                f"the episode ended in an error, so its last calls may be missing: {episode.error}"
            )
        elif self.is_whole and episode.stop is Stop.GUEST_LOST:
            yield f"the episode's VM was found wrecked after its last turn: {episode.forfeit}"
        if plugins := sorted({step.call.tool for step in self.steps} - BUILT_IN.keys()):
            yield f"the code of these tools runs again on this host: {', '.join(plugins)}"

    @asynccontextmanager
    async def rebuilt(self, progress: Progress) -> AsyncIterator[VM]:
        async with AsyncExitStack() as stack:
            with progress.stage("starting the VM"):
                farm = await stack.enter_async_context(self._farm)
                vm = await stack.enter_async_context(farm.restore(await farm.snapshot(self.task)))
                await watch_workspace(vm)
            with progress.stage("replaying calls", len(self.steps)) as stage:
                async with self._models:
                    await self._play_all(vm, stage)
            with _blamed_on(self.steps[-1].turn if self.steps else 0):
                await self._check_the_workspace(vm)
                if (await vm.exec("true", cwd="/")).exit_code:
                    _log.warning("no shell starts in this VM any more; try an earlier --turn")
            yield vm

    async def _play_all(self, vm: VM, stage: Stage) -> None:
        deadline, was_busy = vm.link.busy_seconds + self._seconds, False
        thinking = self.episode.seconds.get("model", 0) / max(len(self.episode.turns), 1)
        for turn, group in groupby(self.steps, lambda step: step.turn):
            stage.detail, steps = f"turn {turn}", list(group)
            with _blamed_on(turn):
                for step in steps:
                    await self._play(vm, step, self._seconds_for(step, deadline, vm))
                    stage.done += 1
                is_busy = await vm.link.has_processes()
            if is_busy and (not was_busy or any(s.call.args.get("background") for s in steps)):
                # A server had the time that the model took over its next turn to come up.
                await asyncio.sleep(min(thinking, _LONGEST_PAUSE_SECONDS))
            was_busy = is_busy

    def _seconds_for(self, step: Step, deadline: float, vm: VM) -> float:
        """The time limit ends only the call that it ended then, however slow this host is."""
        if not step.met_the_limit:
            return self._seconds
        killed_after = step.killed_after
        left = deadline - vm.link.busy_seconds if killed_after is None else killed_after
        return max(min(left, self._seconds), _LEAST_SECONDS)

    async def _play(self, vm: VM, step: Step, seconds: float) -> None:
        call, self._models.playing = step.call, (vm, step.recorded)
        try:
            result = await self._toolbox.execute(
                call, vm.as_root() if call.as_root else vm, seconds
            )
        except (HarnessError, ModelError) as error:
            _log.warning("turn %d: could not replay %s: %s", step.turn, call.tool, error)
            result = refused(call, "it could not be replayed.")
        if difference := compare(step, result):
            self.differences.append(difference)

    async def _check_the_workspace(self, vm: VM) -> None:
        episode = self.episode
        has_submitted = episode.stop and not episode.forfeit and vm.workspace != WHOLE_MACHINE
        if not (self.is_whole and has_submitted):
            return
        try:
            # Nothing else would put an agent program's work there.
            has_services = bool(self.task.services) and not episode.agent
            self.drift = await reconcile(self._farm, vm, episode.submission, has_services)
        except OSError as error:
            _log.warning("the workspace may differ from the submission: %s", error.strerror)


@contextmanager
def _blamed_on(turn: int) -> Iterator[None]:
    try:
        yield
    except GuestError as error:
        raise GuestError(
            f"replaying turn {turn} wrecked the VM: {error}; pass --turn {turn} or less"
        ) from None
