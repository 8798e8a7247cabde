"""Looks, from inside a policy's VM, for hidden files and later git history."""

import asyncio
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from envfarm.authoring.validation import copies
from envfarm.authoring.validation.disk import Disk, TooLarge, list_disk
from envfarm.authoring.validation.hidden import Secret, Visible, secrets_of
from envfarm.authoring.validation.history import history_faults
from envfarm.authoring.validation.survey import Survey
from envfarm.authoring.validation.verdict import Fault, Kind, Verdict
from envfarm.errors import FarmError, GuestError, InputError
from envfarm.farm.farm import Farm
from envfarm.farm.snapshot import Snapshot
from envfarm.farm.vm import VM
from envfarm.files import File
from envfarm.task import Task

_SURVEYS_KEPT = 8


@dataclass
class _Shared:
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    survey: Survey | None = None


class LeakFinder:
    """A snapshot is surveyed once. Each task on it then costs a look at its own workspace."""

    def __init__(self, farm: Farm) -> None:
        self._farm = farm
        self._shared: OrderedDict[tuple[str, str | None], _Shared] = OrderedDict()

    async def check(self, task: Task, solved: Mapping[str, File | None], verdict: Verdict) -> None:
        """`solved` has the solution's changes. The findings are added to `verdict`."""
        try:
            await self._check(task, solved, verdict)
        except TooLarge as limit:
            verdict.unchecked.append(f"hidden files and git history were not looked for: {limit}")
        except (FarmError, GuestError, InputError, OSError) as error:
            message = "the policy's VM could not be searched for hidden files and git history"
            verdict.faults.append(Fault(Kind.ERROR, message, str(error)))

    async def _check(self, task: Task, solved: Mapping[str, File | None], verdict: Verdict) -> None:
        snapshot = replace(await self._farm.snapshot(task), egress=())
        shared = await self._survey_of(snapshot, task)
        async with self._farm.restore(snapshot) as vm:
            workspace = vm.workspace
            own = await _survey_workspace(vm, workspace, snapshot, shared)
            disks, visible = (shared.disk, own.disk), Visible(task.visible, workspace)
            secrets = secrets_of(task, workspace, _fixed_files(solved, workspace, disks))
            found = await copies.find_copies(vm, disks, secrets)
            verdict.faults += copies.copy_faults(found, visible)
            verdict.faults += copies.folder_faults(shared.disk, visible)
            verdict.faults += await copies.settings_faults(vm, disks, task, visible)
        await own.read_elsewhere(self._farm)
        # A file that is on the disk has been dealt with, whether or not it is meant to be.
        unseen = [secret for secret in secrets if secret not in found]
        _check_history((shared, own), workspace, unseen, visible, verdict)

    async def _survey_of(self, snapshot: Snapshot, task: Task) -> Survey:
        shared = self._shared.setdefault(key := (snapshot.saved.build, task.user), _Shared())
        self._shared.move_to_end(key)
        if len(self._shared) > _SURVEYS_KEPT:
            self._shared.popitem(last=False)
        async with shared.lock:
            if shared.survey is None:
                async with self._farm.restore(replace(snapshot, workspace={})) as vm:
                    survey = Survey(await list_disk(vm))
                    await survey.read_here(vm, survey.disk.repositories)
                await survey.read_elsewhere(self._farm)
                shared.survey = survey
            return shared.survey


async def _survey_workspace(vm: VM, workspace: str, snapshot: Snapshot, shared: Survey) -> Survey:
    """What the task writes into each clone, and so is not in the snapshot."""
    survey = Survey(await list_disk(vm, workspace) if snapshot.workspace else Disk())
    written = [f"{workspace}/{path}" for path in snapshot.workspace]
    paths = [r for r in survey.disk.repositories if any(p.startswith(f"{r}/") for p in written)]
    # A worktree has a file in place of the folder.
    if any(f"{workspace}/.git" in disk.sizes for disk in (shared.disk, survey.disk)):
        paths.append(f"{workspace}/.git")
    await survey.read_here(vm, paths)
    return survey


def _fixed_files(
    solved: Mapping[str, File | None], workspace: str, disks: Sequence[Disk]
) -> dict[str, File | None]:
    """A file that the solution adds may be one that it only moved."""
    return {
        path: file
        for path, file in solved.items()
        if any(f"{workspace}/{path}" in disk.sizes for disk in disks)
    }


def _check_history(
    surveys: Sequence[Survey],
    workspace: str,
    secrets: Sequence[Secret],
    visible: Visible,
    verdict: Verdict,
) -> None:
    repositories = {path: r for survey in surveys for path, r in survey.repositories.items()}
    guarded = [r for path, r in repositories.items() if f"{path}/HEAD" not in visible]
    verdict.faults += history_faults(guarded, workspace, secrets)
    verdict.unchecked += [
        f"the git repository {path} could not be read: {cause}"
        for survey in surveys
        for path, cause in survey.unreadable.items()
        if f"{path}/HEAD" not in visible
    ]
