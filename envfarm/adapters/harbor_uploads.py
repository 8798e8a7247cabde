"""Copies files and folders into a VM, a chunk at a time. They keep their modes, and are root's."""

import os
import posixpath
import stat
from collections.abc import Iterator
from pathlib import Path

from envfarm.adapters.harbor_downloads import is_folder
from envfarm.farm.trees import put_tree
from envfarm.farm.vm import CHUNK_BYTES, VM
from envfarm.files import File, Tree


async def upload_file(vm: VM, source: Path, target: str) -> None:
    """Into `target`, if that is a folder."""
    if (target := vm.absolute(target)).endswith("/") or await is_folder(vm, target):
        target = posixpath.join(target, source.name)
    with source.open("rb") as file:
        status, (folder, name) = os.fstat(file.fileno()), posixpath.split(target)
        start = File(data=file.read(CHUNK_BYTES), mode=status.st_mode & 0o777)
        await put_tree(vm, folder, {name: start})
        while chunk := file.read(CHUNK_BYTES):
            end = file.tell()
            await vm.link.call("write", chunk, path=target, offset=end - len(chunk), size=end)


async def upload_folder(vm: VM, source: Path, target: str) -> None:
    """Lays what it holds over `target`. Links stay links."""
    target, size = vm.absolute(target), 0
    batch: Tree = {}
    for path, status in _walk(source):
        name, mode = str(path.relative_to(source)), status.st_mode & 0o777
        if stat.S_ISDIR(status.st_mode):
            batch[name] = File(kind="directory", mode=mode)
        elif stat.S_ISLNK(status.st_mode):
            batch[name] = File(data=os.readlink(bytes(path)), kind="symlink")
        elif stat.S_ISREG(status.st_mode):
            is_large = status.st_size > CHUNK_BYTES
            batch[name] = File(data=b"" if is_large else path.read_bytes(), mode=mode)
            if (size := size + status.st_size) > CHUNK_BYTES:
                await put_tree(vm, target, batch)
                batch, size = {}, 0
            if is_large:
                await upload_file(vm, path, posixpath.join(target, name))
    await put_tree(vm, target, batch)


def _walk(root: Path) -> Iterator[tuple[Path, os.stat_result]]:
    folders = [root]
    while folders:
        for path in folders.pop().iterdir():
            if stat.S_ISDIR((status := path.lstat()).st_mode):
                folders.append(path)
            yield path, status
