"""Finds the host's processes that are in a PID namespace. All sandboxes share one look at /proc."""

import os
import time
from collections import defaultdict

_FRESH_SECONDS = 0.1


class ProcessTable:
    def __init__(self) -> None:
        # A process never changes its namespace, and one that reuses an id has a new inode.
        self._namespaces: dict[tuple[int, int], str] = {}
        self._members: dict[str, list[int]] = {}
        self._read_at = -_FRESH_SECONDS

    def members(self, namespace: str) -> list[int]:
        if time.monotonic() - self._read_at >= _FRESH_SECONDS:
            self._read()
        return self._members.get(namespace, [])

    def _read(self) -> None:
        with os.scandir("/proc") as entries:
            found = [(int(entry.name), entry.inode()) for entry in entries if entry.name.isdigit()]
        known = self._namespaces
        self._namespaces = {key: known.get(key) or _namespace_of(key[0]) for key in found}
        self._members = defaultdict(list)
        for (pid, _), namespace in self._namespaces.items():
            self._members[namespace].append(pid)
        self._read_at = time.monotonic()


def _namespace_of(pid: int) -> str:
    try:
        return os.readlink(f"/proc/{pid}/ns/pid")
    except OSError:
        return "unknown"
