"""Moves the files that a separate verifier is to see from the policy's machine to its own."""

import asyncio
import io
import posixpath
import tarfile
from collections.abc import Sequence

from pydantic import Field, field_validator

from envfarm import GuestError
from envfarm.farm.trees import put_tree
from envfarm.farm.vm import VM
from envfarm.files import File, Tree, check_relative
from envfarm.inputs import Strict
from envfarm.task import TESTS
from envfarm_graders.broken import NOT_FOUND

_ARCHIVE = "/tmp/envfarm-artifacts.tar"
_MAX_BYTES = 256 << 20
_MAX_FILES = 20_000
_PACK_SECONDS = 600


class Artifact(Strict):
    path: str = Field(min_length=1, max_length=1000)
    exclude: list[str] = Field(default_factory=list)

    @field_validator("path")
    @classmethod
    def _lies_apart_from_the_tests(cls, path: str) -> str:
        check_relative(path.strip("/"))
        if f"{path}/".startswith(f"{TESTS}/"):
            raise ValueError(f"cannot be in {TESTS}")
        return path.rstrip("/")


ALWAYS = Artifact(path="/logs/artifacts")

Taken = dict[str, Tree]
"""By each artifact's absolute path: it and what it holds, relative to its folder."""


async def take(vm: VM, artifacts: Sequence[Artifact]) -> Taken:
    """One that the policy never made is left out."""
    taken: Taken = {}
    room = _MAX_BYTES
    for artifact in artifacts:
        folder, name = posixpath.split(path := vm.absolute(artifact.path))
        excluded = [f"--exclude={pattern}" for pattern in artifact.exclude]
        try:
            await vm.write(_ARCHIVE, b"")
            argv = ["tar", "-cf", _ARCHIVE, *excluded, "-C", folder, f"./{name}"]
            if (await vm.exec(argv, timeout=_PACK_SECONDS, cwd="/")).exit_code == NOT_FOUND:
                raise ValueError("the machine has no tar")
            room -= len(archive := await vm.read(_ARCHIVE, max_bytes=room))
            taken[path] = await asyncio.to_thread(unpack, archive, name)
        except (OSError, ValueError, tarfile.TarError) as error:
            raise GuestError(f"the artifact {path} cannot be taken: {error}") from None
    return taken


async def place(vm: VM, taken: Taken) -> None:
    for path, tree in taken.items():
        folder, name = posixpath.split(path)
        try:
            if tree:
                await put_tree(vm, folder, {name: None})
                await put_tree(vm, folder, tree, owned=True)
        except (OSError, ValueError) as error:
            raise GuestError(f"the artifact {path} cannot be written: {error}") from None


def unpack(archive: bytes, name: str) -> Tree:
    """Only what lies under `name`, and no link that could lead out of it."""
    tree: Tree = {}
    if not archive:
        return tree
    size = 0
    with tarfile.open(fileobj=io.BytesIO(archive), mode="r:") as tar:
        for count, member in enumerate(tar):
            if count == _MAX_FILES or (size := size + member.size) > _MAX_BYTES:
                raise ValueError(f"over {_MAX_FILES} files or {_MAX_BYTES >> 20} MiB")
            path = posixpath.normpath(member.name)
            if path.partition("/")[0] == name and (file := _read(tar, member, tree)):
                tree[path] = file
                size += len(file.data) if member.islnk() else 0
    return tree


def _read(tar: tarfile.TarFile, member: tarfile.TarInfo, earlier: Tree) -> File | None:
    if member.isdir():
        return File(kind="directory", mode=0o777)
    if member.islnk():
        twin = earlier.get(posixpath.normpath(member.linkname))
        return twin if twin and twin.kind == "file" else None
    if member.issym():
        leaves = member.linkname.startswith("/") or ".." in member.linkname.split("/")
        is_top = "/" not in posixpath.normpath(member.name)
        target = member.linkname.encode(errors="surrogateescape")
        return None if leaves or is_top else File(data=target, kind="symlink", mode=0o777)
    content = tar.extractfile(member) if member.isreg() else None
    return File(data=content.read(), mode=member.mode & 0o755 | 0o644) if content else None
