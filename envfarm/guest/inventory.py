"""Lists a disk's regular files with their sizes, a page at a time. Links are never followed."""

import os
import zlib
from contextlib import suppress

from envfarm.guest.protocol import Reply

_PAGE_FILES = 20_000
_KERNEL_FOLDERS = (b"/proc", b"/sys")


def list_files(data: bytes) -> Reply:
    """`data` has the folders to walk, with a NUL between them.

    The reply has `SIZE PATH` for each file and `- PATH` for each folder that is left, likewise.
    """
    folders = data.split(b"\0")
    records: list[bytes] = []
    while folders and len(records) < _PAGE_FILES:
        # A service may remove its files meanwhile.
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folders.pop()) as entries:
            for entry in entries:
                if entry.is_file(follow_symlinks=False):
                    try:
                        records.append(b"%d %s" % (entry.stat().st_size, entry.path))
                    except FileNotFoundError:
                        continue
                elif entry.is_dir(follow_symlinks=False) and entry.path not in _KERNEL_FOLDERS:
                    folders.append(entry.path)
    records += [b"- " + folder for folder in folders]
    return {}, zlib.compress(b"\0".join(records), 1)
