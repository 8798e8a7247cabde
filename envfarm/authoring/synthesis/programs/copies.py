"""Prints the functions that the image has in files named like the repository's modules.

Stdin has the modules' paths from their import root. A vendored copy ends in the same path.
"""

import contextlib
import json
import os
import re
import subprocess
import sys
import zipfile
from typing import Iterator  # noqa: UP035

DEFINITION = re.compile(rb"^[ \t]*(?:async )?def (\w+)", re.MULTILINE)
SKIPPED = ("/proc", "/sys", "/dev", "/workspace", "/tests")


def search(names: "set[str]") -> "list[str]":
    skip = [word for path in SKIPPED for word in ("-path", path, "-prune", "-o")]
    match = [word for name in names for word in ("-o", "-name", name)]
    command = ["find", "/", *skip, "(", "-name", "*.whl", *match, ")", "-print0"]
    return os.fsdecode(subprocess.run(command, stdout=subprocess.PIPE).stdout).split("\0")[:-1]


def sources(found: str, modules: "list[str]") -> "Iterator[tuple[str, bytes]]":
    if found.endswith(".whl"):
        with zipfile.ZipFile(found) as wheel:
            for member in wheel.namelist():
                yield from ((m, wheel.read(member)) for m in modules if is_copy(member, m))
        return
    for module in modules:
        if is_copy(found, module):
            with open(found, "rb") as file:
                yield module, file.read()


def is_copy(path: str, module: str) -> bool:
    return f"/{path}".endswith(f"/{module}")


def main() -> None:
    modules = json.load(sys.stdin)
    copies: dict[str, list[str]] = {}
    for found in search({os.path.basename(module) for module in modules}):
        with contextlib.suppress(OSError, zipfile.BadZipFile):
            for module, text in sources(found, modules):
                copies.setdefault(module, []).extend(n.decode() for n in DEFINITION.findall(text))
    json.dump(copies, sys.stdout)


if __name__ == "__main__":
    main()
