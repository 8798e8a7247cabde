"""Child processes that cannot outlive this one."""

import os
from collections.abc import Sequence


def tethered(argv: Sequence[str], signal: str = "KILL") -> list[str]:
    """Wraps a command so that the kernel signals it when this process dies, even by SIGKILL.

    The signal also fires when the spawning thread exits, so spawn from the event loop's thread.
    """
    # The shell covers a parent that died before setpriv asked for the signal.
    guard = f'[ "$PPID" = {os.getpid()} ] && exec "$@"'
    return ["setpriv", "--pdeathsig", signal, "/bin/sh", "-c", guard, "sh", *argv]
