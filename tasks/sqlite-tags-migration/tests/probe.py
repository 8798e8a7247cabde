"""Runs the statements on standard input, one a line, and prints their rows.

The line `.migrate` applies the new migration, as migrate.py does.
"""

import sqlite3
import sys
from pathlib import Path

# A copy, as the submission may have edited the first migration.
SHIPPED = """
PRAGMA foreign_keys = ON;
CREATE TABLE notes (id INTEGER PRIMARY KEY, title TEXT NOT NULL, tags TEXT);
CREATE TABLE comments (
    id INTEGER PRIMARY KEY,
    note_id INTEGER NOT NULL REFERENCES notes (id) ON DELETE CASCADE,
    body TEXT NOT NULL
);
"""


def main():
    db = sqlite3.connect(":memory:", isolation_level=None)
    db.executescript(SHIPPED)
    for line in sys.stdin.read().splitlines():
        if line == ".migrate":
            db.executescript(f"BEGIN;\n{Path('migrations/002_tags.sql').read_text()}\n;COMMIT;")
            continue
        try:
            for row in db.execute(line):
                print(*row, sep="|")
        except sqlite3.IntegrityError:
            print("rejected")


if __name__ == "__main__":
    main()
