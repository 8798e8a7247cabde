"""The SQLite file in which a server leaves answers and ratings, and the learner takes them.

An answer can be rated until it is due, and trained on only after that. Both sides read the clock
while they hold the write lock, so the learner never misses a rating that was acknowledged.
"""

import logging
import os
import sqlite3
import sys
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import NamedTuple

from envfarm.config.realtime import Rating, RealtimeConfig
from envfarm.episode import Segment
from envfarm.errors import FarmError, InputError
from envfarm.inputs import naming, unreadable

_log = logging.getLogger("envfarm.serving")

FORMAT = 1
FILE = "answers.sqlite"

_DAY_SECONDS = 86400
_LOCK_SECONDS = 30.0
_PAGE_ROWS = 4096
_UNRATED = "rating IS NULL AND NOT is_silent AND segment IS NOT NULL"
_SCHEMA = (
    """CREATE TABLE answers (
        number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL, choice INTEGER NOT NULL,
        model TEXT NOT NULL, due REAL NOT NULL, is_silent INTEGER NOT NULL, rating TEXT,
        segment BLOB, UNIQUE (id, choice))""",
    "CREATE INDEX by_time ON answers (due)",
    f"CREATE INDEX unrated ON answers (due) WHERE {_UNRATED}",
    "CREATE TABLE updates (name TEXT NOT NULL, parent TEXT NOT NULL, root TEXT NOT NULL)",
    f"PRAGMA user_version = {FORMAT}",
)

Key = tuple[str, int]
"""An answer's id, and the number of one of its choices."""


@dataclass(slots=True)
class Entry:
    model: str
    due: float
    is_silent: bool
    rating: Rating | None = None


class Update(NamedTuple):
    name: str
    parent: str
    """The id of the model that it went on from."""
    root: str
    """The id of its nearest ancestor that the learner did not make."""


class FeedbackLog:
    """It blocks, and is for one thread at a time. Once it is open, it fails with `FarmError`."""

    def __init__(self, config: RealtimeConfig) -> None:
        self._config, self.path = config, Path(config.dir, FILE)
        with naming("realtime.dir"):
            _create_privately(self.path)
            try:
                self._open()
            except (sqlite3.Error, FarmError) as error:
                raise InputError(f"{self.path}: {error.__cause__ or error}") from None

    def close(self) -> None:
        self._db.close()

    def add(self, key: Key, entry: Entry, segment: Segment) -> int:
        """Returns how many of the oldest answers had to make room."""
        packed, dropped = zlib.compress(segment.model_dump_json().encode(), 1), 0
        with self._transaction() as db:
            row = (*key, *astuple(entry), packed)
            db.execute("INSERT INTO answers VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)", row)
            oldest = "DELETE FROM answers WHERE number = (SELECT min(number) FROM answers)"
            while self._bytes() > self._config.max_mib << 20 and db.execute(oldest).rowcount:
                dropped += 1
        return dropped

    def find(self, key: Key) -> Entry | None:
        query = "SELECT model, due, is_silent, rating FROM answers WHERE id = ? AND choice = ?"
        with self._transaction() as db:
            row = db.execute(query, key).fetchone()
        return Entry(*row) if row else None

    def rate(self, key: Key, rating: Rating) -> bool:
        """Whether the answer is here, and will be trained on with that rating."""
        change = "UPDATE answers SET rating = ? WHERE id = ? AND choice = ? AND due > ?"
        with self._transaction() as db:
            return db.execute(change, (rating, *key, time.time())).rowcount > 0

    def due(self) -> Iterator[tuple[int, Entry]]:
        """With their numbers, the newest first. Without those that have a reward but no tokens.

        A page at a time: a backlog may not fit in memory, and a long read holds up a sweep.
        """
        with self._transaction():
            now, before = time.time(), sys.maxsize
        query = (
            "SELECT number, model, due, is_silent, rating FROM answers WHERE number < ?"
            f" AND due <= ? AND (segment IS NOT NULL OR ?) ORDER BY number DESC LIMIT {_PAGE_ROWS}"
        )
        with_erased = self._config.rewards.unrated is None
        while True:
            with self._transaction("DEFERRED") as db:
                rows = db.execute(query, (before, now, with_erased)).fetchall()
            if not rows:
                return
            yield from ((number, Entry(*rest)) for number, *rest in rows)
            before = rows[-1][0]

    def segment(self, number: int) -> Segment | None:
        """None if it has been deleted or is damaged, which must not stop all later updates."""
        with self._transaction("DEFERRED") as db:
            row = db.execute("SELECT segment FROM answers WHERE number = ?", (number,)).fetchone()
        try:
            return Segment.model_validate_json(zlib.decompress(row[0])) if row and row[0] else None
        except (zlib.error, ValueError):
            _log.warning("%s: answer %d is damaged, so it is left out", self.path, number)
            return None

    def updates(self) -> list[Update]:
        with self._transaction("DEFERRED") as db:
            return [Update(*row) for row in db.execute("SELECT * FROM updates ORDER BY rowid")]

    def spend(self, numbers: Iterable[int], update: Update | None) -> None:
        """The answers go and the update that they made comes, both or neither."""
        with self._transaction() as db:
            db.executemany("DELETE FROM answers WHERE number = ?", zip(numbers))
            if update:
                db.execute("INSERT INTO updates VALUES (?, ?, ?)", update)
        self.sweep()

    def sweep(self) -> None:
        """Erases what is too old, and the tokens of answers that will never have a reward."""
        with self._transaction() as db:
            now = time.time()
            kept_from = now - self._config.keep_days * _DAY_SECONDS
            db.execute("DELETE FROM answers WHERE due < ?", (kept_from,))
            if self._config.rewards.unrated is None:
                db.execute(f"UPDATE answers SET segment = NULL WHERE due < ? AND {_UNRATED}", [now])
        with self._failing():  # The journal still holds copies of what was erased.
            self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def _open(self) -> None:
        self._db = sqlite3.connect(
            self.path, _LOCK_SECONDS, isolation_level=None, check_same_thread=False
        )
        try:
            for setting in ("journal_mode = WAL", "synchronous = NORMAL", "secure_delete = ON"):
                self._db.execute(f"PRAGMA {setting}")
            with self._transaction() as db:
                if (found := self._pragma("user_version")) > FORMAT:
                    raise InputError(f"{self.path}: format {found} needs a newer envfarm")
                for statement in () if found else _SCHEMA:
                    db.execute(statement)
        except BaseException:
            self.close()
            raise

    def _pragma(self, name: str) -> int:
        return int(self._db.execute(f"PRAGMA {name}").fetchone()[0])

    def _bytes(self) -> int:
        pages = self._pragma("page_count") - self._pragma("freelist_count")
        return pages * self._pragma("page_size")

    @contextmanager
    def _transaction(self, kind: str = "IMMEDIATE") -> Iterator[sqlite3.Connection]:
        with self._failing(), self._db:
            self._db.execute(f"BEGIN {kind}")
            yield self._db

    @contextmanager
    def _failing(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise FarmError(f"{self.path}: {error}") from error


def _create_privately(path: Path) -> None:
    """SQLite gives its journal the file's permissions."""
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        if any(path.parent.glob("[!.]*")) and not path.exists():
            raise InputError(f"{path.parent}: not empty, and not a folder of recorded answers")
        # Only a new one: closing any descriptor of a file frees this process's locks on it.
        if not path.exists():
            os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600))
    except OSError as error:
        raise unreadable(path.parent, error) from None
