"""Reads a checkout through git, with the settings off by which its config could start a program."""

import os
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from envfarm.errors import InputError

_INERT = ("core.fsmonitor=false", "log.showSignature=false", "core.hooksPath=/dev/null")
_FIX = r"\b(fix(es|ed|ing)?|bug|bugfix|regression|crash(es)?|incorrect(ly)?|wrong)\b"
MOST_COMMITS = 2000


class Commit(NamedTuple):
    id: str
    subject: str
    paths: list[str]


def is_checkout(root: Path) -> bool:
    return os.path.lexists(root / ".git")


def tracked_files(root: Path) -> set[str]:
    return set(os.fsdecode(_output(root, "ls-files", "-z")).split("\0"))


def fix_commits(root: Path) -> Iterator[Commit]:
    """Newest first, each with the files that it modified."""
    if _git(root, "rev-parse", "--verify", "HEAD").returncode:
        return
    search = ("--no-merges", f"-{MOST_COMMITS}", "-i", "-E", f"--grep={_FIX}")
    shape = ("-z", "--name-only", "--no-renames", "--diff-filter=M", "--format=%x00%x00%H %s")
    log = os.fsdecode(_output(root, "log", *search, *shape, "HEAD", "--"))
    for entry in filter(None, (entry.strip("\0") for entry in log.split("\0\0"))):
        header, *paths = entry.split("\0")
        commit, _, subject = header.partition(" ")
        yield Commit(commit, subject, [path.removeprefix("\n") for path in paths])


def undo(root: Path, commit: str, path: str, current: bytes) -> bytes | None:
    """`current` without what the commit did to `path`, unless later work is in the way."""
    blobs = [_git(root, "cat-file", "blob", f"{commit}{side}:{path}") for side in ("", "^")]
    if any(blob.returncode for blob in blobs):
        return None
    # A checkout on Windows has other line ends than its blobs.
    ending = b"\r\n" if b"\r\n" in current else b"\n"
    texts = [blob.stdout.replace(b"\r\n", b"\n").replace(b"\n", ending) for blob in blobs]
    with tempfile.TemporaryDirectory() as folder:
        names = ("current", "fixed", "broken")
        for name, text in zip(names, (current, *texts), strict=True):
            Path(folder, name).write_bytes(text)
        merged = _git(Path(folder), "merge-file", "-p", *names)
    return None if merged.returncode else merged.stdout


def _output(root: Path, *arguments: str) -> bytes:
    result = _git(root, *arguments)
    if result.returncode:
        cause = result.stderr.decode(errors="replace").strip().partition("\n")[0]
        raise InputError(f"{root}: git cannot read it: {cause}")
    return result.stdout


def _git(folder: Path, *arguments: str) -> subprocess.CompletedProcess[bytes]:
    settings = [word for setting in _INERT for word in ("-c", setting)]
    env = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    # A partial clone fetches what it lacks, by a command that its config names.
    env["GIT_ALLOW_PROTOCOL"] = ""
    command = ["git", "--no-pager", *settings, *arguments]
    try:
        return subprocess.run(
            command, cwd=folder, env=env, stdin=subprocess.DEVNULL, capture_output=True
        )
    except FileNotFoundError:
        raise InputError(f"{folder}: is a git checkout, and git is not installed") from None
