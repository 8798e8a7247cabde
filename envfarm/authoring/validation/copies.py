"""Looks for hidden files on a policy's disk. Only paths go in: files are compared on the host."""

import tomllib
from collections.abc import Iterator, Sequence
from contextlib import suppress

from envfarm.authoring.validation.disk import Disk
from envfarm.authoring.validation.hidden import Secret, Visible
from envfarm.authoring.validation.verdict import Fault, Kind, some
from envfarm.farm.vm import VM
from envfarm.task import TESTS, Task

_HIDDEN_FOLDERS = (TESTS, "/solution")
_SETTINGS_BYTES = 16 << 20
_ADVICE = "or list it under `visible` if that is meant"


async def find_copies(
    vm: VM, disks: Sequence[Disk], secrets: Sequence[Secret]
) -> dict[Secret, list[str]]:
    """Only files of the right size are read, each once."""
    by_content: dict[bytes, list[Secret]] = {}
    for secret in secrets:
        for data in secret.spellings:
            by_content.setdefault(data, []).append(secret)
    copies: dict[Secret, list[str]] = {}
    for size in set(map(len, by_content)):
        for path in {path for disk in disks for path in disk.of_size(size)}:
            for secret in by_content.get(await _read(vm, path, size), ()):
                copies.setdefault(secret, []).append(path)
    return {secret: sorted(copies[secret]) for secret in secrets if secret in copies}


def copy_faults(copies: dict[Secret, list[str]], visible: Visible) -> Iterator[Fault]:
    leaked = {
        secret.name: paths
        for secret, paths in copies.items()
        if secret.replaces not in paths and not any(path in visible for path in paths)
    }
    if leaked:
        lines = (f"{path} is {name}" for name, paths in leaked.items() for path in paths)
        message = f"the policy can read {some(list(leaked))}; remove each copy, {_ADVICE}"
        yield Fault(Kind.LEAK, message, "\n".join(lines))


def folder_faults(disk: Disk, visible: Visible) -> Iterator[Fault]:
    for folder in _HIDDEN_FOLDERS:
        if paths := sorted(path for path in disk.under(folder) if path not in visible):
            message = f"the policy's VM has files in {folder}; remove that folder, {_ADVICE}"
            yield Fault(Kind.LEAK, message, "\n".join(paths))


async def settings_faults(
    vm: VM, disks: Sequence[Disk], task: Task, visible: Visible
) -> list[Fault]:
    """A task.toml with `cases` holds their answers."""
    answers = [cases for spec in task.graders if (cases := (spec.model_extra or {}).get("cases"))]
    paths = {path for disk in disks for path in disk.named("task.toml") if path not in visible}
    message = f"the policy can read task.toml, with the answers to its cases; remove it, {_ADVICE}"
    return [
        Fault(Kind.LEAK, message, path)
        for path in sorted(paths if answers else ())
        if any(cases in answers for cases in _cases_in(await _read(vm, path, _SETTINGS_BYTES)))
    ]


def _cases_in(settings: bytes) -> list[object]:
    with suppress(ValueError, RecursionError):
        graders = tomllib.loads(settings.decode("utf-8-sig")).get("graders")
        if isinstance(graders, list):
            return [grader.get("cases") for grader in graders if isinstance(grader, dict)]
    return []


async def _read(vm: VM, path: str, max_bytes: int) -> bytes:
    """What the task's user may not read, the policy cannot either."""
    try:
        return await vm.read(path, max_bytes=max_bytes)
    except OSError:
        return b""
