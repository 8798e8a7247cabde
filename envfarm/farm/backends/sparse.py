"""Sparse files: a guest's memory and its disk are mostly holes."""

import errno
import os
from collections.abc import Iterator
from pathlib import Path

from envfarm.farm import host
from envfarm.farm.backends.syscalls import copy_file_range

_DISK_FEATURES = (
    "none,extent,dir_index,dir_nlink,filetype,ext_attr,extra_isize,large_file,huge_file,"
    # No journal, no backups and no initialised tables, so an empty disk takes almost no space.
    "flex_bg,uninit_bg,sparse_super,sparse_super2"
)

Run = tuple[int, int]
"""An offset and a length, in bytes."""


def create(path: Path, size_mib: int) -> None:
    with path.open("xb") as file:
        file.truncate(size_mib << 20)


async def create_disk(path: Path, size_mib: int) -> None:
    """An empty ext4 file system."""
    create(path, size_mib)
    layout = ("-b", "4096", "-I", "256", "-i", "8192", "-m", "0", "-O", _DISK_FEATURES)
    lazily = ("-E", "lazy_itable_init=1,num_backup_sb=0,nodiscard,root_owner=0:0")
    await host.run([host.require("mke2fs"), "-q", "-t", "ext4", *layout, *lazily, path])


def data_runs(descriptor: int) -> Iterator[Run]:
    end = 0
    while True:
        try:
            start = os.lseek(descriptor, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
            raise
        end = os.lseek(descriptor, start, os.SEEK_HOLE)
        yield start, end - start


def copy(source: Path, target: Path) -> None:
    """Keeps the holes. A file system that can share blocks does."""
    with source.open("rb") as old, target.open("xb") as new:
        new.truncate(os.fstat(old.fileno()).st_size)
        for offset, length in data_runs(old.fileno()):
            while length:
                if not (done := copy_file_range(old.fileno(), new.fileno(), length, offset)):
                    raise OSError(errno.EIO, "The file shrank while it was copied", str(source))
                offset, length = offset + done, length - done
