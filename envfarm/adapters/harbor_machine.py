"""The VM of one Harbor environment: what it is made from, its network, and who broke it."""

import asyncio
import re
import shlex
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from envfarm.adapters.harbor_uploads import upload_folder
from envfarm.errors import FarmError, GuestError, StartError
from envfarm.farm.context import WHOLE_MACHINE
from envfarm.farm.egress import egress
from envfarm.farm.farm import Farm
from envfarm.farm.images import get_image
from envfarm.farm.provision import start_services
from envfarm.farm.snapshot import Snapshot, Step
from envfarm.farm.vm import VM
from envfarm.formats.foreign.container import Container
from envfarm.formats.foreign.harbor import SETTINGS, container_of
from envfarm.formats.foreign.harbor_config import Environment
from envfarm.formats.foreign.overrides import Fields
from envfarm.image_names import anchored
from envfarm.inputs import Strict, validate
from envfarm.network_rules import EVERYWHERE, AllowList
from envfarm.task import Task

# Harbor holds the instruction and does the grading, so a snapshot needs neither. As root on the
# whole machine, the farm scans no workspace and gives none away, which is as Docker has it.
_BARE: Fields = {"instruction": "-", "graders": [{"type": "harbor"}], "carry": "disk"}
_BARE |= {"workdir": WHOLE_MACHINE, "user": "root"}
_LOOPBACK = re.compile(r"localhost|127(\.\d+){3}(/\d+)?")


def rules_of(mode: str, hosts: Sequence[str]) -> list[str]:
    """A guest always reaches its own loopback, so that needs no rule."""
    if mode == "public":
        return [EVERYWHERE]
    others = [host for host in hosts if not _LOOPBACK.fullmatch(host)]
    return validate(_Hosts, {"allowed_hosts": others}, "network").allowed_hosts


class _Hosts(Strict):
    allowed_hosts: AllowList


@dataclass(frozen=True)
class Blueprint:
    container: Container
    task: Task
    env: Mapping[str, str] = field(repr=False)
    """These may be secrets, so an entrypoint that gets any starts after the snapshot."""

    @classmethod
    def read(
        cls, source: Path, settings: Mapping[str, object], env: Mapping[str, str]
    ) -> "Blueprint":
        """`settings` are keys of `[environment]`. Raises `InputError` for what cannot run here."""
        source = source.absolute()
        folder = next((f for f in source.parents if (f / SETTINGS).exists()), source.parent)
        environment = validate(Environment, settings, folder / SETTINGS)
        container = container_of(environment, source, folder)
        fields = container.task_fields(folder) | _BARE | {"name": folder.name or "-"}
        fields["image"] = anchored(fields["image"], folder)
        return cls(container, validate(Task, fields, folder / SETTINGS), env)

    async def snapshot(self, farm: Farm) -> Snapshot:
        task = self.task.model_copy(update={"services": []}) if self.env else self.task
        if task.services:
            workdir = self.container.workdir or (await get_image(task.image)).workdir or "/"
            enter = "mkdir -p {0} && cd {0} && ".format(shlex.quote(workdir))
            services = [s.model_copy(update={"command": enter + s.command}) for s in task.services]
            task = task.model_copy(update={"services": services})
        snapshot = await farm.snapshot(task)
        image = snapshot.saved.spec.image
        workdir = self.container.workdir or image.workdir or "/"
        context = replace(snapshot.context, workspace=workdir)
        return replace(snapshot, context=context.with_user(self.container.user or image.user))

    async def launch(self, vm: VM) -> None:
        """Starts what the snapshot left out."""
        if self.env:
            context = vm.link.context
            await start_services(self.task, replace(context, env={**context.env, **self.env}), vm)


class Machine:
    """A guest that was wrecked is replaced by a fresh clone, so that there is something to grade.

    `folders` are made for everyone to write to, and `files` are laid over the working folder.
    """

    def __init__(
        self,
        farm: Farm,
        snapshot: Snapshot,
        launch: Step,
        folders: Sequence[str],
        files: Path | None,
    ) -> None:
        self._farm = farm
        self._snapshot = snapshot
        self._launch = launch
        self._folders = folders
        self._files = files
        self._allowed: Sequence[str] = ()
        self._vm: VM | None = None
        self._is_closed = False
        self._life, self._network = AsyncExitStack(), AsyncExitStack()
        self._changing = asyncio.Lock()

    @asynccontextmanager
    async def use(self) -> AsyncIterator[VM]:
        async with self._changing:
            vm = self._vm or await self._start()
        try:
            yield vm
        except GuestError:
            if self._vm is vm:
                self._vm = None
            raise

    async def allow(self, rules: Sequence[str]) -> None:
        """Connections that are open are reset, so none outlives the rules that let it through."""
        before, self._allowed = self._allowed, rules
        if self._vm and before != rules:
            async with self.use() as vm, self._changing:
                await self._network.aclose()
                await vm.link.call("network_down")
                await self._network.enter_async_context(egress(vm.link, rules))

    async def close(self) -> None:
        self._is_closed = True
        async with self._changing:
            await self._end()

    async def _start(self) -> VM:
        await self._end()
        if self._is_closed:
            raise FarmError("the VM is closed")
        vm = await self._life.enter_async_context(self._farm.restore(self._snapshot))
        try:
            await self._furnish(vm)
            await self._launch(vm)
            await self._network.enter_async_context(egress(vm.link, self._allowed))
        except BaseException as error:
            await self._end()
            if isinstance(error, GuestError | OSError):
                raise StartError(f"cannot start a VM: {error}") from error
            raise
        self._vm = vm
        return vm

    async def _furnish(self, vm: VM) -> None:
        command = shlex.join(["mkdir", "-p", vm.workspace, *self._folders])
        if self._folders:
            command += f" && chmod 777 {shlex.join(self._folders)}"
        if (result := await vm.as_root().exec(command, cwd="/")).exit_code:
            problem = result.stderr.decode(errors="replace").strip()[-300:]
            raise StartError(f"cannot make the working folder and the logs' folders: {problem!a}")
        if self._files:
            await upload_folder(vm, self._files, vm.workspace)

    async def _end(self) -> None:
        self._vm = None
        try:
            await self._network.aclose()
        finally:
            await self._life.aclose()
