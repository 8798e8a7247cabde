"""A run directory as it stands now."""

import json
import os
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self, TypeVar

from pydantic import BaseModel

from envfarm.errors import InputError
from envfarm.inputs import validate
from envfarm.runs import rows
from envfarm.runs.reader import Facts, read_facts, read_json
from envfarm.runs.timeline import Moment
from envfarm.viewer.follow import Tail, is_foreign
from envfarm.viewer.row import Row

# A live run adds to its timeline far more often than this.
_SILENCE_SECONDS = 60

T = TypeVar("T")


class Step(BaseModel, extra="allow"):
    step: int


class Run:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.root = Path(os.path.realpath(path))
        self.episodes = Tail(self.root / rows.EPISODES, Row)
        self.steps = Tail(self.root / rows.METRICS, Step)
        self.moments = Tail(self.root / rows.TIMELINE, Moment)
        self._tails = (self.episodes, self.steps, self.moments)
        for name in (rows.RUN, rows.EPISODES, rows.METRICS, rows.TIMELINE):
            if is_foreign(self.root / name):
                raise InputError(f"{path / name}: is a link or no file, which is not followed")
        self.facts = read_facts(path)
        self.notes: dict[str, Any] = {}
        """All of `run.json`."""
        self.version = 0
        self._seen: object = None
        self._derived: dict[object, Any] = {}
        self.refresh()

    @property
    def share_read(self) -> float:
        return min(tail.share_read for tail in self._tails)

    def refresh(self) -> None:
        """Takes in a little more of each file. `version` goes up if there is news."""
        self._read_notes()
        for tail in self._tails:
            tail.advance()
        self.status = self.facts.status
        if self.status == "running" and not self._shows_life():
            self.status = "killed"
        sizes = [(tail.rewrites, len(tail.rows), tail.unreadable) for tail in self._tails]
        # While a backlog is read, the page would only slow that down by asking again.
        seen = (json.dumps(self.notes), self.status, sizes) if self.share_read == 1 else "behind"
        if seen != self._seen:
            self._seen, self._derived = seen, {}
            self.version += 1

    def catch_up(self) -> Self:
        while self.share_read < 1:
            self.refresh()
        return self

    def derived(self, make: Callable[[Self], T]) -> T:
        """Made once for each version."""
        if make not in self._derived:
            self._derived[make] = make(self)
        value: T = self._derived[make]
        return value

    def groups(self) -> dict[str, list[Row]]:
        groups = defaultdict(list)
        for row in self.episodes.rows:
            groups[row.group].append(row)
        return dict(groups)

    def by_id(self) -> dict[str, Row]:
        return {row.id: row for row in self.episodes.rows}

    def _read_notes(self) -> None:
        """If they are gone or damaged, the last good ones stand."""
        path = self.root / rows.RUN
        with suppress(InputError):
            if not is_foreign(path):
                notes = read_json(path)
                self.facts, self.notes = validate(Facts, notes, path), notes

    def _shows_life(self) -> bool:
        """Trying the lock could make a resume fail, so this only looks at it."""
        try:
            lock = (self.root / rows.LOCK).lstat()
        except OSError:
            return False
        with suppress(OSError):
            if f":{lock.st_ino} " in Path("/proc/locks").read_text():
                return True
        # Its writer may be on another host.
        written = [lock.st_mtime]
        for tail in self._tails:
            with suppress(OSError):
                written.append(tail.path.lstat().st_mtime)
        return time.time() - max(written) < _SILENCE_SECONDS
