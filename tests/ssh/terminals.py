"""Runs `envfarm shell` as a process, on a pseudo-terminal or not."""

import os
import subprocess
import termios
from contextlib import contextmanager

from support import ENVFARM


@contextmanager
def started(*argv, **streams):
    with subprocess.Popen(list(map(str, argv)), **streams) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def on_a_terminal(*arguments):
    """Checks that the terminal is left as it was found."""
    keyboard, terminal = os.openpty()
    try:
        termios.tcsetwinsize(terminal, (30, 100))
        before = termios.tcgetattr(terminal)
        streams = dict.fromkeys(["stdin", "stdout", "stderr"], terminal)
        with started("setsid", "--ctty", *ENVFARM, "shell", *arguments, **streams) as process:
            yield process, keyboard
        assert termios.tcgetattr(terminal) == before and os.get_blocking(terminal)
    finally:
        os.close(keyboard)
        os.close(terminal)


def read_until(descriptor, marker):
    seen = b""
    while marker not in seen:
        seen += os.read(descriptor, 1 << 16)
    return seen
