"""Runs commands in an empty folder, and reports the lines that they print."""

import io
import os
import runpy
import sys
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path


def play(script, saved=None):
    os.chdir(tempfile.mkdtemp())
    if saved:
        Path("chores.json").write_text(saved)
    return [line for command in script.split(";") for line in _run(command.split())]


def _run(arguments):
    # Each command starts afresh, so only what it saved reaches the next.
    for name in [name for name in sys.modules if name.partition(".")[0] == "chores"]:
        del sys.modules[name]
    sys.argv = ["chores", *arguments]
    output, errors, status = io.StringIO(), io.StringIO(), 0
    try:
        with redirect_stdout(output), redirect_stderr(errors):
            runpy.run_module("chores", run_name="__main__")
    except SystemExit as exit:
        status = exit.code
    lines = [] if "add" in arguments else output.getvalue().splitlines()
    if isinstance(status, str) or (status == 1 and errors.getvalue()):
        return [*lines, f"refused: {' '.join(arguments)}"]
    return [*lines, f"exit status {status}"] if status else lines
