import sqlite3
from pathlib import Path

import pytest

MANY = [f"t{number}" for number in range(30)]
NOTES = [
    (2, "Plan", " Work, to do,,WORK "),
    (3, "Untagged", None),
    (5, "Blank", " , "),
    (7, "Chores", "homework,To Do,"),
    (8, "Odd", 'it\'s,"q",a\\b,100%,007,Été'),
    (9, "Many", ",".join(MANY)),
]
LINKS = {
    2: ["work", "to do"],
    7: ["homework", "to do"],
    8: ["it's", '"q"', "a\\b", "100%", "007", "Été"],
    9: MANY,
}


def migrated(notes, comments):
    db = sqlite3.connect(":memory:", isolation_level=None)
    db.execute("PRAGMA foreign_keys = ON")
    db.executescript(Path("migrations/001_notes.sql").read_text())
    db.executemany("INSERT INTO notes VALUES (?, ?, ?)", notes)
    db.executemany("INSERT INTO comments VALUES (?, ?, ?)", comments)
    db.executescript(f"BEGIN;\n{Path('migrations/002_tags.sql').read_text()}\n;COMMIT;")
    return db


@pytest.fixture
def db():
    return migrated(NOTES, [(4, 2, "Agreed")])


def rows(db, query):
    return sorted(db.execute(query))


def test_tags_are_split(db):
    assert rows(db, "SELECT note_id, name FROM note_tags JOIN tags ON tags.id = tag_id") == sorted(
        (note, name) for note, names in LINKS.items() for name in names
    )
    assert rows(db, "SELECT name FROM tags") == sorted(
        {(name,) for names in LINKS.values() for name in names}
    )


def test_other_data_is_unchanged(db):
    assert rows(db, "SELECT * FROM notes") == [note[:2] for note in NOTES]
    assert rows(db, "SELECT * FROM comments") == [(4, 2, "Agreed")]


def test_an_empty_database_migrates():
    assert rows(migrated([], []), "SELECT * FROM tags") == []


@pytest.mark.parametrize(
    "statement",
    [
        "INSERT INTO tags (id, name) VALUES (999, 'work')",
        "INSERT INTO note_tags (note_id, tag_id) SELECT note_id, tag_id FROM note_tags LIMIT 1",
        "INSERT INTO note_tags (note_id, tag_id) SELECT 999, min(id) FROM tags",
        "INSERT INTO note_tags (note_id, tag_id) SELECT 2, max(id) + 1 FROM tags",
    ],
)
def test_constraints(db, statement):
    with pytest.raises(sqlite3.IntegrityError):
        db.execute(statement)


def test_deletes_cascade(db):
    db.execute("DELETE FROM notes WHERE id <> 7")
    db.execute("DELETE FROM tags WHERE name = 'to do'")
    assert rows(db, "SELECT note_id FROM note_tags") == [(7,)]
    assert rows(db, "SELECT * FROM comments") == []
