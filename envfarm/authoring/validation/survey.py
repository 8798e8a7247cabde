"""Takes stock of a machine: its files, and the git repositories among them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from envfarm.authoring.validation.disk import Disk
from envfarm.authoring.validation.repository import (
    Repository,
    Unreadable,
    copy_out,
    read_copy,
    read_repository,
)
from envfarm.errors import FarmError
from envfarm.farm.farm import Farm
from envfarm.farm.vm import VM
from envfarm.files import Tree

_IMAGE_WITH_GIT = "python"


@dataclass
class Survey:
    """Call `read_here` in the VM, and `read_elsewhere` once that is gone, lest the two deadlock."""

    disk: Disk
    repositories: dict[str, Repository] = field(default_factory=dict)
    unreadable: dict[str, str] = field(default_factory=dict)
    _copies: dict[str, Tree] = field(default_factory=dict)

    async def read_here(self, vm: VM, paths: Sequence[str]) -> None:
        for path in paths:
            try:
                self.repositories[path] = await read_repository(vm, path)
            except (Unreadable, OSError):
                await self._copy(vm, path)

    async def read_elsewhere(self, farm: Farm) -> None:
        while self._copies:
            path, copy = self._copies.popitem()
            try:
                async with farm.restore(await farm.snapshot(_IMAGE_WITH_GIT)) as vm:
                    self.repositories[path] = await read_copy(vm, path, copy)
            except (Unreadable, OSError, FarmError) as error:
                self.unreadable[path] = str(error)

    async def _copy(self, vm: VM, path: str) -> None:
        sizes = {file: self.disk.sizes[file] for file in self.disk.under(path)}
        try:
            self._copies[path] = await copy_out(vm, path, sizes)
        except (Unreadable, OSError) as error:
            self.unreadable[path] = str(error)
