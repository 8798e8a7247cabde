"""System calls that a Python built against an old C library lacks, as conda-forge's does."""

import ctypes
import os

# The same on every architecture.
_PIDFD_SEND_SIGNAL, _PIDFD_OPEN = 424, 434

_libc = ctypes.CDLL(None, use_errno=True)


def pidfd_open(pid: int) -> int:
    return _checked(_libc.syscall(*map(ctypes.c_long, (_PIDFD_OPEN, pid, 0))))


def pidfd_send_signal(pidfd: int, signal: int) -> None:
    _checked(_libc.syscall(*map(ctypes.c_long, (_PIDFD_SEND_SIGNAL, pidfd, signal, 0, 0))))


def copy_file_range(source: int, target: int, length: int, offset: int) -> int:
    """To the same offset. Linux copies under 2 GiB in one call, so the count fits an int."""
    old, new = (ctypes.byref(ctypes.c_int64(offset)) for _ in range(2))
    return _checked(_libc.copy_file_range(source, old, target, new, ctypes.c_size_t(length), 0))


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    return result
