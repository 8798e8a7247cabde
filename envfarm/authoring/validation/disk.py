"""The files on a VM's disk, as its agent lists them. The image needs no program for this."""

import zlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from envfarm.errors import GuestError
from envfarm.farm.vm import VM

MAX_FILES = 2_000_000
_PAGE_BYTES = 256 << 20
_PAGE_SECONDS = 600


class TooLarge(Exception):
    """Says which limit a scan met."""


@dataclass(frozen=True)
class Disk:
    sizes: dict[str, int] = field(default_factory=dict)
    """Of each regular file, by its absolute path."""

    def of_size(self, size: int) -> list[str]:
        return self._by_size.get(size, [])

    def named(self, name: str) -> list[str]:
        if name not in self._found:
            self._found[name] = [path for path in self.sizes if path.endswith(f"/{name}")]
        return self._found[name]

    def under(self, folder: str) -> list[str]:
        if (prefix := f"{folder}/") not in self._found:
            self._found[prefix] = [path for path in self.sizes if path.startswith(prefix)]
        return self._found[prefix]

    @cached_property
    def repositories(self) -> list[str]:
        """Git folders, bare or not, whatever they are named."""
        folders = (path.removesuffix("/HEAD") for path in self.named("HEAD"))
        return [folder for folder in folders if self.under(f"{folder}/objects")]

    @cached_property
    def _by_size(self) -> dict[int, list[str]]:
        paths = defaultdict(list)
        for path, size in self.sizes.items():
            paths[size].append(path)
        return paths

    @cached_property
    def _found(self) -> dict[str, list[str]]:
        """Every task that shares the snapshot asks the same questions."""
        return {}


async def list_disk(vm: VM, root: str = "/") -> Disk:
    sizes: dict[str, int] = {}
    folders, seen = [root.encode()], 0
    while folders:
        _, page = await vm.link.call("inventory", b"\0".join(folders), seconds=_PAGE_SECONDS)
        folders = []
        for size, path in _records(page):
            seen += 1
            if size is None:
                folders.append(path)
            else:
                sizes[path.decode(errors="surrogateescape")] = size
        if seen > MAX_FILES:
            raise TooLarge(f"the disk holds over {MAX_FILES:,} files")
    return Disk(sizes)


def _records(page: bytes) -> Iterator[tuple[int | None, bytes]]:
    try:
        for record in filter(None, zlib.decompressobj().decompress(page, _PAGE_BYTES).split(b"\0")):
            size, path = record.split(b" ", 1)
            yield None if size == b"-" else int(size), path
    except (zlib.error, ValueError):
        raise GuestError("the machine sent a malformed list of files") from None
