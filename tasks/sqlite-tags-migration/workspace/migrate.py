"""Brings a notes database up to date: python3 migrate.py FILE."""

import sqlite3
import sys
from pathlib import Path


def migrate(db: sqlite3.Connection) -> None:
    db.execute("PRAGMA foreign_keys = ON")
    (current,) = db.execute("PRAGMA user_version").fetchone()
    for path in sorted(Path(__file__).with_name("migrations").glob("*.sql")):
        version = int(path.name[:3])
        if version > current:
            db.executescript(
                f"BEGIN;\n{path.read_text()}\n;PRAGMA user_version = {version}; COMMIT;"
            )


if __name__ == "__main__":
    migrate(sqlite3.connect(sys.argv[1]))
