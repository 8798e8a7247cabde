"""`envfarm shell`."""

import os
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from envfarm.cli.options import Assignments, BackendName
from envfarm.cli.text import printable
from envfarm.errors import GuestError, InputError

if TYPE_CHECKING:
    from envfarm.controller.progress import Progress
    from envfarm.farm.farm import Farm
    from envfarm.farm.ssh.settings import Settings
    from envfarm.farm.vm import VM
    from envfarm.task import Task

_COMMAND = "envfarm.command"
_MOST_LISTED_TASKS = 20

_Open = Callable[["Progress"], AbstractAsyncContextManager["VM"]]
_Use = Callable[["VM"], Awaitable[int]]


class WithCommand(TyperCommand):
    """Keeps the words after `--` apart, so that they are never taken for arguments."""

    allow_extra_args = True

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        split = args.index("--") if "--" in args else len(args)
        ctx.meta[_COMMAND] = args[split + 1 :]
        if extra := super().parse_args(ctx, args[:split]):
            raise InputError(f"unexpected argument '{extra[0]}'; a command goes after --")
        return extra

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- COMMAND...]"]


def shell(
    context: typer.Context,
    source: Annotated[
        str,
        typer.Argument(
            metavar="TASKS|IMAGE|RUN",
            help="An image, a task folder, a folder of them, JSONL, file.py:function or a run.",
        ),
    ] = "python",
    episode: Annotated[
        str | None, typer.Argument(metavar="EPISODE", help="The id of one of the run's episodes.")
    ] = None,
    turn: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            help="The episode's VM as it was before turn N. Turns count from 0, so 0 is the fresh"
            " VM. By default, as it was at the end.",
        ),
    ] = None,
    tasks: Annotated[
        str | None, typer.Option(metavar="PATH", help="Take the episode's task from here, by name.")
    ] = None,
    assignments: Assignments = None,
    task: Annotated[str | None, typer.Option(metavar="NAME", help="Which task of a set.")] = None,
    backend: BackendName = None,
    ssh: Annotated[bool, typer.Option("--ssh", help="Serve SSH until interrupted.")] = False,
    host: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="For --ssh; by default 127.0.0.1.")
    ] = None,
    port: Annotated[
        int | None, typer.Option(metavar="N", help="For --ssh; by default a free one.")
    ] = None,
    authorized_keys: Annotated[
        str | None, typer.Option(metavar="FILE", help="For --ssh; by default a throwaway key.")
    ] = None,
) -> None:
    """Open a terminal, or run a command, in the VM of a task, an image or a run's episode.

    An episode's VM is rebuilt by playing its tool calls again, by default on the run's backend.
    """
    from envfarm.farm.farm import Farm

    command: list[str] = context.meta[_COMMAND]
    if ssh and command:
        raise InputError("--ssh takes no command; give it to the ssh client")
    if ssh:
        from envfarm.farm.ssh.settings import read_settings

        address = "127.0.0.1" if host is None else host
        use = partial(_serve, read_settings(authorized_keys, address, port or 0))
    elif (host, port, authorized_keys) != (None, None, None):
        raise InputError("--host, --port and --authorized-keys need --ssh")
    else:
        use = partial(_attach, command)
    if episode is not None:
        from envfarm.cli.shell_episode import prepare

        if task is not None:
            raise InputError("--task picks from a set of tasks, and an episode has only one")
        opening = prepare(source, episode, turn, tasks, backend, assignments or [])
        raise typer.Exit(_in_a_vm(opening, use))
    try:
        if turn is not None or tasks is not None or assignments:
            raise InputError("--turn, --tasks and --set need a RUN and an EPISODE")
        farm = Farm("auto" if backend is None else backend, warm=0)
        opening = partial(_fresh, farm, _find(source, task))
    except InputError:
        from envfarm.controller.replay_record import refuse_a_run_alone

        refuse_a_run_alone(Path(source))
        raise
    raise typer.Exit(_in_a_vm(opening, use))


def _find(source: str, name: str | None) -> "str | Task":
    from envfarm.farm.images import bundled_recipes, check_image
    from envfarm.formats.task_folder import SETTINGS
    from envfarm.formats.tasks import load_tasks

    if os.path.basename(source) == SETTINGS:
        source = os.path.dirname(source) or "."
    # A folder that happens to be called `python` is no reason to refuse the default.
    is_task = os.path.exists(Path(source, SETTINGS))
    is_default = source in bundled_recipes() and not name and not is_task
    if is_default or _is_image(source):
        if name is not None:
            raise InputError(f"--task picks from a set of tasks, and '{source}' is not one")
        check_image(source)
        return source
    placed = {task.name: (place, task) for place, task in load_tasks(source)}
    place, task = placed[_pick(placed, source, name)]
    try:
        check_image(task.image)
    except InputError as error:
        raise InputError(f"{place}: {error}") from None
    return task


def _is_image(source: str) -> bool:
    from envfarm import plugins
    from envfarm.image_names import BUNDLED_PREFIX, local_path

    if local_path(source):
        return not os.path.isdir(source)
    if os.path.exists(source) or plugins.is_file_reference(source):
        return False
    # With no tag, `tasks/typo` is likelier a path than an image in a registry.
    is_path = "/" in source and ":" not in source and not source.startswith(BUNDLED_PREFIX)
    return not (is_path or source.lower().endswith(".jsonl"))


def _pick(tasks: Collection[str], source: str, name: str | None) -> str:
    from envfarm.inputs import suggest

    if name is None and len(tasks) > 1:
        raise InputError(f"{source}: holds {len(tasks)} tasks; pick one, as in --task {min(tasks)}")
    if name is None:
        return min(tasks)
    if name not in tasks:
        hint = suggest(name, tasks)
        is_short = len(tasks) <= _MOST_LISTED_TASKS or hint.endswith("?")
        raise InputError(f"{source}: no task is called '{name}'{hint if is_short else ''}")
    return name


@asynccontextmanager
async def _fresh(farm: "Farm", source: "str | Task", progress: "Progress") -> AsyncIterator["VM"]:
    async with AsyncExitStack() as stack:
        with progress.stage("starting the VM"):
            await stack.enter_async_context(farm)
            vm = await stack.enter_async_context(farm.restore(await farm.snapshot(source)))
        yield vm


def _in_a_vm(opening: _Open, use: _Use) -> int:
    from envfarm.cli.display import Display
    from envfarm.cli.interrupts import run_until_signal
    from envfarm.controller.progress import Progress

    status, progress = 0, Progress()

    async def work() -> None:
        nonlocal status
        async with AsyncExitStack() as stack:
            with Display(progress):
                vm = await stack.enter_async_context(opening(progress))
            status = await use(vm)

    return run_until_signal(work()) or status


async def _attach(command: list[str], vm: "VM") -> int:
    from envfarm.farm.ssh.console import attach

    try:
        return await attach(vm.link, command[0] if len(command) == 1 else command or None)
    except OSError as error:
        raise GuestError(f"cannot start a session: {error.strerror}") from None


async def _serve(settings: "Settings", vm: "VM") -> int:
    from envfarm.farm.ssh.gateway import serve

    async with serve(vm, settings) as access, vm.link.pinned():
        host_key = access.known_hosts.read_text().split(maxsplit=1)[1].strip()
        print(
            f"serving on {settings.address} port {access.port}; Ctrl-C ends the VM", file=sys.stderr
        )
        print(f"host key: {host_key}", file=sys.stderr)
        print(printable(access.command), flush=True)
        await vm.link.watch()
    return 0
