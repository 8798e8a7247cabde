"""Moves file trees into a VM, and the workspace's changes out of one."""

import errno
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import takewhile
from typing import Annotated, Literal, NamedTuple

from pydantic import BaseModel, Field

from envfarm.farm.context import WHOLE_MACHINE
from envfarm.farm.line import parse
from envfarm.farm.vm import CHUNK_BYTES, VM
from envfarm.files import Changes, File, RelativePath, Submission, Tree
from envfarm.guest.protocol import Reply
from envfarm.guest.trees import Entry, is_bytecode

MAX_CHANGED_FILES = 20_000
MAX_CHANGED_BYTES = 64 << 20
_BATCH_ENTRIES = 500
_SCAN_SECONDS = 600

_Kind = Literal["file", "symlink", "directory", "large", "deleted"]


class _Changed(BaseModel):
    entries: list[
        tuple[
            RelativePath, _Kind, Annotated[int, Field(ge=0, le=0o777)], Annotated[int, Field(ge=0)]
        ]
    ]


class _Marked(BaseModel):
    files: int


class Reported(NamedTuple):
    """A path as the guest found it. The data of a `large` file must be read apart."""

    path: str
    kind: _Kind
    mode: int
    size: int
    data: bytes


async def put_workspace(vm: VM, tree: Tree) -> None:
    """Dated back, so that an edit in the same second or clock tick still shows as newer."""
    await put_tree(vm, vm.workspace, tree, age=2, owned=True)


async def hand_over_workspace(vm: VM) -> None:
    """Gives the task's user what root has put there."""
    if (owner := vm.link.context.owner) and vm.workspace != WHOLE_MACHINE:
        await vm.link.call("hand_over", seconds=_SCAN_SECONDS, root=vm.workspace, owner=owner)


async def put_tree(
    vm: VM, root: str, tree: Mapping[str, File | None], age: float = 0, owned: bool = False
) -> None:
    """Lays the tree over `root`, replacing whatever is in the way. `None` deletes a path.

    The files are root's, or with `owned` the task's user's.
    """
    owner = vm.link.context.owner if owned else None
    put = partial(vm.link.call, "put", root=root, age=age, owner=owner)
    entries: list[Entry] = []
    payload = bytearray()
    for entry, data in _pieces(tree):
        if len(entries) == _BATCH_ENTRIES or len(payload) >= CHUNK_BYTES:
            await put(bytes(payload), entries=entries)
            entries, payload = [], bytearray()
        entries.append(entry)
        payload += data
    await put(bytes(payload), entries=entries)


async def date_in_order(vm: VM, paths: Sequence[str]) -> None:
    """Makes each of these workspace files newer than the one before, for tools such as make."""
    if len(paths) > 1:
        entries = [(path, "touched", 0, 0) for path in paths]
        await vm.link.call("put", seconds=_SCAN_SECONDS, root=vm.workspace, entries=entries, age=0)


def _pieces(tree: Mapping[str, File | None]) -> Iterator[tuple[Entry, bytes]]:
    # Deletions go first: a deleted path may lie under one that has become a file.
    for path, file in sorted(tree.items(), key=lambda item: (item[1] is not None, item[0])):
        if file is None:
            yield (path, "deleted", 0, 0), b""
            continue
        for offset in range(0, max(len(file.data), 1), CHUNK_BYTES):
            data = file.data[offset : offset + CHUNK_BYTES]
            yield (path, "more" if offset else file.kind, file.mode, len(data)), data


async def watch_workspace(vm: VM) -> int:
    """Returns how many files and links it holds, bytecode aside."""
    if vm.workspace == WHOLE_MACHINE:
        return 0
    only = _with_folders(vm.origin.workspace) if vm.origin and vm.origin.is_watched else None
    header, _ = await vm.link.call("mark", seconds=_SCAN_SECONDS, root=vm.workspace, only=only)
    return parse(_Marked, header).files


def _with_folders(tree: Tree) -> list[str]:
    """The paths that a scan would find of it."""
    paths = set()
    for path in tree:
        names = list(takewhile(lambda name: not is_bytecode(name), path.split("/")))
        paths |= {"/".join(names[: depth + 1]) for depth in range(len(names))}
    return sorted(paths)


async def collect_changes(vm: VM, *, drop_bytecode: bool = False) -> Submission:
    """Ends every process, as one that is still writing would make the result depend on timing."""
    await vm.link.call("kill_all")
    return await read_changes(vm, drop_bytecode=drop_bytecode)


async def read_changes(vm: VM, *, drop_bytecode: bool = False) -> Submission:
    """What changed since `watch_workspace`. Raises `OSError` past the limits.

    Bytecode is never among it. `drop_bytecode` also removes new `__pycache__` folders from the VM.
    """
    if vm.workspace == WHOLE_MACHINE:
        return Submission({})
    reply = await vm.link.call(
        "changes",
        seconds=_SCAN_SECONDS,
        root=vm.workspace,
        limit=MAX_CHANGED_FILES,
        drop_bytecode=drop_bytecode,
    )
    entries = list(_reported(reply))
    if len(entries) > MAX_CHANGED_FILES:
        raise OSError(errno.EFBIG, f"more than {MAX_CHANGED_FILES} files changed")
    # Set-up may have changed a file, so only those written after the restore are known.
    original: Tree = vm.origin.workspace if vm.origin else {}
    changes: Changes = {}
    room = MAX_CHANGED_BYTES - len(reply[1])
    for path, kind, mode, _, data in entries:
        if kind == "large":
            kind, data = "file", await _read_within(vm, path, room)
            room -= len(data)
        file = None if kind == "deleted" else File(data=data, kind=kind, mode=mode)
        if file is None or file != original.get(path):
            changes[path] = file
    order = (entry.path for entry in entries if entry.kind in ("file", "large"))
    return Submission(dict(sorted(changes.items())), order=order)


async def look_up(vm: VM, paths: Sequence[str]) -> list[Reported]:
    """Those of these workspace paths that exist. No link is followed."""
    reply = await vm.link.call(
        "changes", seconds=_SCAN_SECONDS, root=vm.workspace, limit=len(paths), paths=paths
    )
    return list(_reported(reply))


def _reported(reply: Reply) -> Iterator[Reported]:
    (header, payload), end = reply, 0
    for path, kind, mode, size in parse(_Changed, header).entries:
        start, end = end, end + (0 if kind == "large" else size)
        yield Reported(path, kind, mode, size, payload[start:end])


async def _read_within(vm: VM, path: str, room: int) -> bytes:
    try:
        return await vm.as_root().read(path, max_bytes=room)
    except OSError as error:
        if error.errno == errno.EFBIG:
            raise OSError(errno.EFBIG, f"more than {MAX_CHANGED_BYTES >> 20} MiB changed") from None
        raise
