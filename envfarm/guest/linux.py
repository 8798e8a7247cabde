"""The system calls that Python 3.11 does not wrap."""

import ctypes
import os

MS_RDONLY = 0x1
MS_NOATIME = 0x400
MS_BIND = 0x1000
MS_MOVE = 0x2000

_MNT_DETACH = 0x2
_CLONE_NEWPID = 0x20000000

_libc = ctypes.CDLL(None, use_errno=True)


def mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    os.makedirs(target, exist_ok=True)
    result = _libc.mount(
        source.encode(), target.encode(), kind.encode(), ctypes.c_ulong(flags), options.encode()
    )
    _check(result, f"mount {target}")


def pivot_root(path: str) -> None:
    """Makes `path` the root and drops the old one."""
    os.chdir(path)
    _check(_libc.pivot_root(b".", b"."), "pivot_root")
    _check(_libc.umount2(b".", _MNT_DETACH), "umount")
    os.chdir("/")


def put_children_in_new_pid_namespace() -> None:
    _check(_libc.unshare(_CLONE_NEWPID), "unshare")


def load_module(path: str) -> None:
    with open(path, "rb") as module:
        code = module.read()
    _check(_libc.init_module(code, ctypes.c_ulong(len(code)), b""), path)


def _check(result: int, action: str) -> None:
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code), action)
