"""A sandbox's files: its image as a folder, and a snapshot as an archive of the overlay's top.

Host programs do the work, each in a user namespace where it can write to one folder only.
"""

import logging
from functools import partial
from pathlib import Path

from envfarm import cache
from envfarm.errors import FarmError
from envfarm.farm import host
from envfarm.farm.images import Image

_log = logging.getLogger(__name__)

FORMAT = 1
ROOT = "private/root"
"""Where an unpacked image lies in its entry. Other users must not reach its /tmp."""

_ARCHIVE = "files.tar"
# The overlay keeps what it knows about replaced folders in extended attributes.
_TAR = ("tar", "--numeric-owner", "--xattrs", "--xattrs-include=*", "--xattrs-exclude=*.selinux")
# Root of a namespace can read the files that a task closed to their owner.
_AS_ROOT = ("--uid", "0", "--gid", "0", "--cap-add", "ALL")
# As any user but root, unsquashfs gives every file one owner, and skips devices.
_AS_USER = ("--uid", "1", "--gid", "1", "--cap-drop", "ALL")


async def unpacked(image: Image) -> cache.Entry:
    return await cache.entry("roots", cache.key(image.digest, FORMAT), partial(_unpack, image))


async def _unpack(image: Image, folder: Path) -> None:
    _log.info("unpacking the image for the process backend (once)")
    (folder / ROOT).parent.mkdir(mode=0o700)
    options = ("-quiet", "-no-progress", "-no-xattrs", "-no-exit-code", "-dest", folder / ROOT)
    command = ("sh", "-c", 'umask 0; exec "$@"', "sh", "unsquashfs", *options, image.disk)
    await _run("unpack the image", folder, _AS_USER, command)


async def save(upper: Path, folder: Path) -> None:
    options = ("--create", "--sparse", "--file", folder / _ARCHIVE, "--directory", upper, ".")
    # Status 1 says that a process which set-up left running changed a file meanwhile.
    command = ("sh", "-c", '"$@"; [ $? -le 1 ]', "sh", *_TAR, *options)
    await _run("write a snapshot", folder, _AS_ROOT, command)


async def restore(saved: Path, upper: Path) -> None:
    """A copy, and not a lower layer, because folders in one of those cannot be renamed."""
    options = ("--extract", "--file", saved / _ARCHIVE, "--directory", upper)
    await _run("restore a snapshot", upper, _AS_ROOT, (*_TAR, *options))


async def _run(
    action: str, writable: Path, user: tuple[str, ...], command: tuple[str | Path, ...]
) -> None:
    mounts = ("--ro-bind", "/", "/", "--bind", writable, writable.resolve())
    try:
        await host.run(bubblewrap(*user, *mounts, "--unsetenv", "TAR_OPTIONS", *command))
    except FarmError as error:
        host.require_disk_space(writable)
        raise FarmError(f"cannot {action}: {str(error).partition(' failed: ')[2]}") from None


def bubblewrap(*arguments: str | Path) -> list[str]:
    """The command is PID 1 of its namespace, so all that it starts ends with it."""
    # If bwrap is killed just after it forks, its child waits for ever. So it sets its own tether.
    untether = ("setpriv", "--pdeathsig", "clear")
    options = ("--die-with-parent", "--unshare-user", "--unshare-pid", "--as-pid-1")
    return [*untether, "bwrap", *options, *map(str, arguments)]
