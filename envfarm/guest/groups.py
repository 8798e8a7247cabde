"""Keeps each command and all that it starts together, so that they can be ended together."""

import os
from typing import Protocol


class Groups(Protocol):
    def create(self, group: int) -> None: ...

    def join(self, group: int) -> None:
        """Called in the new process, before it runs the command."""

    def kill(self, group: int | None) -> None:
        """`None` is every group."""

    def remove(self, group: int) -> bool:
        """False if a process is still in it."""


class Cgroups:
    def __init__(self, parent: int) -> None:
        self._parent = parent

    def create(self, group: int) -> None:
        os.mkdir(_name(group), dir_fd=self._parent)

    def join(self, group: int) -> None:
        self._control(f"{_name(group)}/cgroup.procs", b"0")

    def kill(self, group: int | None) -> None:
        self._control(f"{'.' if group is None else _name(group)}/cgroup.kill", b"1")

    def remove(self, group: int) -> bool:
        try:
            os.rmdir(_name(group), dir_fd=self._parent)
        except OSError as error:
            return isinstance(error, FileNotFoundError)
        return True

    def _control(self, path: str, value: bytes) -> None:
        descriptor = os.open(path, os.O_WRONLY, dir_fd=self._parent)
        try:
            os.write(descriptor, value)
        finally:
            os.close(descriptor)


def _name(group: int) -> str:
    return f"session-{group}.scope"
