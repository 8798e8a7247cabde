"""Brings a user's agent from an image of its own into a machine that lacks it."""

import asyncio
import os
import stat
from collections.abc import Iterator
from itertools import islice
from pathlib import Path, PurePosixPath

from envfarm.errors import StartError
from envfarm.farm import host
from envfarm.farm.context import WHOLE_MACHINE
from envfarm.farm.images.source import Source, building
from envfarm.farm.provision import step
from envfarm.farm.trees import put_tree
from envfarm.farm.vm import VM
from envfarm.files import File
from envfarm.scratch import Scratch

FOLDER = "/opt/agent"
_BATCH_FILES = 500
_WARM_SECONDS = 600


def overlaps(workspace: str) -> bool:
    ours, theirs = PurePosixPath(FOLDER), PurePosixPath(workspace)
    return workspace != WHOLE_MACHINE and (ours.is_relative_to(theirs) or ours in theirs.parents)


async def install(name: str, source: Source, vm: VM) -> None:
    """Files keep their times, or Python would compile each module again in every clone."""
    image, scratch = await source.image(building), Scratch()
    try:
        unpack = [host.require("unsquashfs", "squashfs-tools"), "-no-progress", "-no-xattrs"]
        await host.run([*unpack, "-dest", scratch.path / "image", image.disk, FOLDER[1:]])
        root = scratch.path.resolve() / f"image{FOLDER}"
        if os.path.realpath(root) != str(root) or not root.is_dir():
            raise StartError(f"agent.image: {name} has no folder {FOLDER}")
        files = _files(root, root)
        with step(None, "agent.image"):
            while batch := await asyncio.to_thread(list, islice(files, _BATCH_FILES)):
                await put_tree(vm, FOLDER, {path: file for path, file, _ in batch})
                await vm.link.call("date", root=FOLDER, times={p: time for p, _, time in batch})
    finally:
        await asyncio.to_thread(scratch.remove)


async def warm(source: Source, vm: VM) -> None:
    for command in (await source.image(building)).warm:
        if FOLDER in command:
            await vm.exec(command, cwd="/", timeout=_WARM_SECONDS)


def _files(root: Path, folder: Path) -> Iterator[tuple[str, File, int]]:
    """Each with its path and its time. No link is followed."""
    for path in sorted(folder.iterdir()):
        status, name = path.lstat(), str(path.relative_to(root))
        mode, time = status.st_mode & 0o777, int(status.st_mtime)
        if stat.S_ISLNK(status.st_mode):
            yield name, File(kind="symlink", data=os.readlink(os.fsencode(path))), time
        elif stat.S_ISREG(status.st_mode):
            yield name, File(data=path.read_bytes(), mode=mode), time
        elif stat.S_ISDIR(status.st_mode):
            yield name, File(kind="directory", mode=mode), time
            yield from _files(root, path)
