"""Finds examples that pass on the correct code, and fail as they are said to on the changed code.

Each runs alone, in a fork and an empty folder, with none of the tests in reach. Stdin has the
request, and stdout gets the examples' numbers.
"""

from __future__ import annotations

import base64
import json
import os
import signal
import sys
import tempfile
from importlib.machinery import SourceFileLoader
from itertools import islice
from typing import Any

WORKSPACE, SECONDS = "/workspace", 60
# Not 0, which an example that exits early gives too.
AS_SAID = 42


def load_instead(files: dict[str, str]) -> None:
    """The workspace is left as it is, for the jobs that follow."""
    usual = SourceFileLoader.get_code

    def get_code(loader: SourceFileLoader, name: str) -> Any:
        if (data := files.get(os.path.relpath(loader.path, WORKSPACE))) is None:
            return usual(loader, name)
        return compile(base64.b64decode(data), loader.path, "exec", dont_inherit=True)

    SourceFileLoader.get_code = get_code  # type: ignore[method-assign,assignment]


def error_of(code: str) -> str:
    try:
        exec(compile(code, "example", "exec", dont_inherit=True), {"__name__": "__main__"})
    except BaseException as error:
        return type(error).__name__
    return ""


def ends_with(error: str, code: str, files: dict[str, str]) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        if child := os.fork():
            return os.waitpid(child, 0)[1] == AS_SAID << 8
        try:
            signal.alarm(SECONDS)
            os.chdir(folder)
            for stream in (1, 2):
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
            load_instead(files)
            os._exit(AS_SAID if error_of(code) == error else 1)
        finally:
            os._exit(1)


def main() -> None:
    request = json.load(sys.stdin)
    sys.path[:1] = [os.path.normpath(f"{WORKSPACE}/{root}") for root in request["roots"]]
    true = (
        number
        for number, (code, error) in enumerate(request["examples"])
        if ends_with("", code, {}) and ends_with(error, code, request["files"])
    )
    print(json.dumps(list(islice(true, request["wanted"]))))


if __name__ == "__main__":
    main()
