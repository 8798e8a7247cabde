"""Brings a VM to the state that a task starts in: its files, its set-up and its services."""

import errno
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from envfarm.errors import GuestError, StartError
from envfarm.farm.context import Context
from envfarm.farm.egress import temporary_egress
from envfarm.farm.trees import hand_over_workspace, put_workspace, watch_workspace
from envfarm.farm.vm import VM, ExecResult
from envfarm.files import digest
from envfarm.task import Service, Task

# Past either of these, writing the files into each clone costs more than a snapshot of their own.
MOST_LOOSE_FILES = 500
MOST_LOOSE_BYTES = 4 << 20
_RETRY_SECONDS = 0.2
_SHOWN_CHARS = 1000


def needs_own_snapshot(task: Task) -> bool:
    if task.setup or task.services or len(task.workspace) > MOST_LOOSE_FILES:
        return True
    return sum(len(file.data) for file in task.workspace.values()) > MOST_LOOSE_BYTES


def identity(task: Task, context: Context) -> object:
    """All that the snapshot depends on. Tasks that differ in anything else share it."""
    services = [(service.name, service.command, service.ready) for service in task.services]
    return digest(task.workspace), task.setup, services, task.network.setup, context.identity


async def enter(context: Context, vm: VM) -> VM:
    """The machine as the task's user sees it."""
    try:
        return await vm.within(context)
    except ValueError as error:
        raise StartError(f"cannot run as {context.user}: {error}") from None


async def make_workspace(context: Context, vm: VM) -> None:
    with step(None, f"the workspace {context.workspace}"):
        await put_workspace(vm := await enter(context, vm), {})
        await hand_over_workspace(vm)


async def watch(context: Context, vm: VM) -> None:
    with step(None, "the workspace"):
        await watch_workspace(await vm.within(context.with_user(None)))


async def set_up(task: Task, context: Context, vm: VM) -> None:
    """As root, so that it can install packages, and make the task's user."""
    vm = await vm.within(context.with_user(None))
    with step(task, "workspace"):
        await put_workspace(vm, task.workspace)
    with step(task, "network.setup"):
        async with temporary_egress(vm.link, task.network.setup) as refusals:
            for number in range(len(task.setup)):
                await _run_setup(task, number, vm, refusals)
    with step(task, "workspace"):
        await hand_over_workspace(await enter(context, vm))


async def _run_setup(task: Task, number: int, vm: VM, refusals: Sequence[str]) -> None:
    with step(task, name := f"setup[{number}]"):
        command = f"exec 2>&1; set -e; {task.setup[number]}"
        result = await vm.exec(command, timeout=task.setup_timeout)
    if result.timed_out or result.exit_code:
        problem = _describe(result, task.setup_timeout)
        causes = "".join(f"; network.setup {refusal}" for refusal in refusals)
        raise StartError(f"task {task.name}: {name} {problem}{causes}")


async def start_services(task: Task, context: Context, vm: VM) -> None:
    """As root, and in order, so that each can rely on those before it."""
    vm = await vm.within(context.with_user(None))
    start = partial(vm.link.call, "start_service", cwd=vm.workspace, env=dict(context.env))
    for service in task.services:
        with step(task, name := f"service {service.name}"):
            log = f"/var/log/{service.name}.log"
            await start(name=service.name, argv=service.command, log=log)
            if problem := await _await_readiness(service, vm):
                tail = await vm.exec(["tail", "-c", str(_SHOWN_CHARS), log])
                raise StartError(f"task {task.name}: {name} {problem}{_tail(tail, 'log')}")


@contextmanager
def step(task: Task | None, name: str) -> Iterator[None]:
    """A guest's `OSError` would otherwise pass for one of the host's cache."""
    where = f"task {task.name}: {name}" if task else name
    try:
        yield
    except GuestError as error:
        raise StartError(f"{where}: {error}") from None
    except OSError as error:
        advice = "; raise disk_mib" if error.errno == errno.ENOSPC else ""
        raise StartError(f"{where}: {error.strerror} in the VM{advice}") from None


async def _await_readiness(service: Service, vm: VM) -> str:
    """What went wrong, if anything. The guest does the sleeping, so that load does not count."""
    deadline, pause = vm.link.busy_seconds + service.timeout, ""
    while True:
        left = deadline - vm.link.busy_seconds
        check = await vm.exec(f"exec 2>&1; {pause}{service.ready}", timeout=left)
        # One that exits with 0 may have left a daemon behind.
        if code := (await vm.link.call("service_status", name=service.name))[0].get("exit_code"):
            return f"exited with status {str(code)[:20]}"
        if check.exit_code == 0 and not check.timed_out:
            return ""
        if vm.link.busy_seconds >= deadline:
            return f"was not ready in {service.timeout:g} s{_tail(check, 'check')}"
        pause = f"sleep {_RETRY_SECONDS}; "


def _describe(result: ExecResult, timeout: float) -> str:
    how = f"took over {timeout:g} s" if result.timed_out else f"exited with {result.exit_code}"
    return how + _tail(result, "output")


def _tail(result: ExecResult, source: str) -> str:
    text = (result.stdout + result.stderr).decode(errors="replace").strip()[-_SHOWN_CHARS:]
    return f"; its {source} says: {text}" if text else ""
