"""Where a machine's commands start, as whom, and with what variables.

The host sends these with each call and the guest keeps none, so tasks that share a snapshot never
see each other's, and a fork, a wake or a reboot cannot lose them.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from envfarm.errors import StartError
from envfarm.farm.accounts import Account, is_root
from envfarm.farm.images import Image, get_image
from envfarm.guest.protocol import Header
from envfarm.image_names import ImageKind, kind_of
from envfarm.task import WORKSPACE, Task

WHOLE_MACHINE = "/"
"""As a workspace, it is never scanned, submitted or given to a user."""

_RESERVED = ("tests", "solution", "proc", "sys", "dev")
# Linux passes about 2 MiB of arguments and variables in all.
_MOST_ENV_BYTES = 1 << 20


@dataclass(frozen=True)
class Context:
    workspace: str = WORKSPACE
    env: Mapping[str, str] = field(default_factory=dict, hash=False)
    user: str | None = None
    """As the task or the image wrote it. None is root."""
    account: Account | None = None
    """What `user` stands for, once a machine has been asked."""

    @classmethod
    def of_image(cls, image: Image) -> Self:
        return cls(image.workdir or WORKSPACE, image.env).with_user(image.user)

    def for_task(self, task: Task) -> Self:
        """The task's keys win over the image's."""
        env = {**self.env, **task.env}
        context = replace(self, workspace=task.workdir or self.workspace, env=env)
        if problem := context._problem(task):
            raise StartError(f"task {task.name}: {problem}")
        return context.with_user(task.user or self.user)

    def _problem(self, task: Task) -> str:
        if (top := self.workspace.split("/")[1]) in _RESERVED:
            return f"its image's WORKDIR is in /{top}, which cannot be a workspace; set `workdir`"
        if self.workspace == WHOLE_MACHINE and task.carry == "files":
            return 'workdir = "/" submits no files, so it needs carry = "disk" or "live"'
        size = sum(len(f"{name}={value}".encode()) for name, value in self.env.items())
        return f"env: over {_MOST_ENV_BYTES >> 20} MiB in all" if size > _MOST_ENV_BYTES else ""

    def with_user(self, user: str | None) -> Self:
        return replace(self, user=user if user and not is_root(user) else None, account=None)

    @property
    def identity(self) -> object:
        return self.workspace, sorted(self.env.items()), self.user

    @property
    def owner(self) -> tuple[int, int] | None:
        return (self.account.uid, self.account.gid) if self.account else None

    def for_program(self, env: Mapping[str, str]) -> Header:
        """The arguments of a call that starts a program, with these variables added."""
        if not (account := self.account):
            return {"env": {**self.env, **env}, "ids": None}
        own = {"HOME": account.home, "USER": account.name, "LOGNAME": account.name}
        return {"env": {**own, **self.env, **env}, "ids": account.ids}


async def workspace_of(task: Task) -> str:
    """Starts no VM. It builds the task's image only if that may have the last word."""
    if task.workdir or kind_of(task.image) is ImageKind.BUNDLED:
        return task.workdir or WORKSPACE
    return Context.of_image(await get_image(task.image)).workspace
