"""The system calls that Python 3.11 does not wrap."""

import ctypes
import os

MS_RDONLY = 0x1
MS_NOATIME = 0x400
MS_BIND = 0x1000
MS_MOVE = 0x2000

CLONE_NEWNS = 0x20000
CLONE_NEWUTS = 0x4000000
CLONE_NEWIPC = 0x8000000
CLONE_NEWUSER = 0x10000000
CLONE_NEWPID = 0x20000000
CLONE_NEWNET = 0x40000000

_MS_REC = 0x4000
_MNT_DETACH = 0x2
_AT_FDCWD = -100
# The same on every architecture.
_SYS_MOUNT_SETATTR = 442
_MOUNT_ATTR_RDONLY = 0x1

_libc = ctypes.CDLL(None, use_errno=True)


def mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    os.makedirs(target, exist_ok=True)
    result = _libc.mount(
        source.encode(), target.encode(), kind.encode(), ctypes.c_ulong(flags), options.encode()
    )
    _check(result, f"mount {target}")


def bind(source: str, target: str) -> None:
    """Takes the mounts below `source` along. `target` must exist, and may be a file."""
    flags = ctypes.c_ulong(MS_BIND | _MS_REC)
    _check(_libc.mount(source.encode(), target.encode(), None, flags, None), f"bind {target}")


def make_read_only(path: str) -> None:
    """Unlike a remount, this leaves the mount's other flags as they are."""
    attributes = (ctypes.c_uint64 * 4)(_MOUNT_ATTR_RDONLY)
    size = ctypes.c_size_t(ctypes.sizeof(attributes))
    result = _libc.syscall(_SYS_MOUNT_SETATTR, _AT_FDCWD, path.encode(), 0, attributes, size)
    _check(result, f"mount_setattr {path}")


def pivot_root(path: str) -> None:
    """Makes `path` the root and drops the old one."""
    os.chdir(path)
    _check(_libc.pivot_root(b".", b"."), "pivot_root")
    _check(_libc.umount2(b".", _MNT_DETACH), "umount")
    os.chdir("/")


def unshare(namespaces: int) -> None:
    _check(_libc.unshare(namespaces), "unshare")


def set_domain_name(name: bytes) -> None:
    _check(_libc.setdomainname(name, ctypes.c_size_t(len(name))), "setdomainname")


def hard_limit(pid: int, resource: int) -> int:
    limits = (ctypes.c_uint64 * 2)()
    _check(_libc.prlimit(pid, resource, None, limits), "prlimit")
    return int(limits[1])


def set_limit(resource: int, value: int) -> None:
    _check(_libc.prlimit(0, resource, (ctypes.c_uint64 * 2)(value, value), None), "prlimit")


def load_module(path: str) -> None:
    with open(path, "rb") as module:
        code = module.read()
    _check(_libc.init_module(code, ctypes.c_ulong(len(code)), b""), path)


def _check(result: int, action: str) -> None:
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code), action)
