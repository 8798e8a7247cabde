"""Saves the machine that a policy leaves, for a task whose graders get more than its files."""

from dataclasses import replace
from functools import partial

from envfarm.errors import GuestError, StartError
from envfarm.farm.provision import start_services
from envfarm.farm.snapshot import Snapshot
from envfarm.farm.vm import VM
from envfarm.task import Task

_SYNC_SECONDS = 600


async def fork_live(vm: VM) -> Snapshot:
    snapshot = await vm.snapshot()
    return replace(snapshot, saved=replace(snapshot.saved, is_untrusted=True))


async def save_disk(vm: VM, task: Task) -> Snapshot:
    """A clone boots afresh from it. Killing processes is not enough, as root can hide one."""
    assert vm.origin
    await vm.link.call("kill_all")
    await vm.link.call("sync", seconds=_SYNC_SECONDS)
    relaunch = (partial(_restart_services, task),)
    saved = replace(await vm.save(), relaunch=relaunch, reboots=True, is_untrusted=True)
    return replace(vm.origin, saved=saved, workspace={})


async def _restart_services(task: Task, vm: VM) -> None:
    try:
        await start_services(task, vm)
    except StartError as error:
        raise GuestError(str(error)) from None
