"""Saves the machine that a policy leaves, for a task whose graders get more than its files."""

import logging
from dataclasses import replace
from functools import cache, partial

from envfarm.errors import GuestError, StartError
from envfarm.farm.context import Context
from envfarm.farm.provision import start_services
from envfarm.farm.snapshot import Snapshot
from envfarm.farm.vm import VM
from envfarm.task import Task

_log = logging.getLogger(__name__)

_SYNC_SECONDS = 600


def carry_of(task: Task, vm: VM) -> str:
    """`machine` is as much of it as the backend can save."""
    if task.carry != "machine":
        return task.carry
    if not vm.can_fork:
        _warn_of_lost_processes()
    return "live" if vm.can_fork else "disk"


@cache
def _warn_of_lost_processes() -> None:
    _log.warning("this backend cannot fork, so graders get the policy's disk without its processes")


async def fork_live(vm: VM) -> Snapshot:
    snapshot = await vm.snapshot()
    return replace(snapshot, saved=replace(snapshot.saved, is_untrusted=True))


async def save_disk(vm: VM, task: Task) -> Snapshot:
    """A clone boots afresh from it. Killing processes is not enough, as root can hide one."""
    assert vm.origin
    await vm.link.call("kill_all")
    await vm.link.call("sync", seconds=_SYNC_SECONDS)
    relaunch = (partial(_restart_services, task, vm.origin.context),)
    saved = replace(await vm.save(), relaunch=relaunch, reboots=True, is_untrusted=True)
    return replace(vm.origin, saved=saved, workspace={})


async def _restart_services(task: Task, context: Context, vm: VM) -> None:
    try:
        await start_services(task, context, vm)
    except StartError as error:
        raise GuestError(str(error)) from None
