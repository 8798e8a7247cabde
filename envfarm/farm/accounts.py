"""Turns a `USER` into numbers, by a guest's own /etc/passwd and /etc/group, as Docker does."""

import re
from dataclasses import dataclass

from envfarm.guest.users import Ids

_NUMBER = re.compile(r"[0-9]{1,10}")
_NO_ID = (1 << 32) - 1


@dataclass(frozen=True)
class Account:
    name: str
    uid: int
    gid: int
    groups: tuple[int, ...]
    home: str

    @property
    def ids(self) -> Ids:
        return self.uid, self.gid, list(self.groups)


def is_root(user: str) -> bool:
    return set(user.split(":")) <= {"root", "0", ""}


def find_account(user: str, passwd: str, group_file: str) -> Account:
    """`user` is USER or USER:GROUP. A number needs no entry. Raises `ValueError` for a name."""
    name, _, group = user.partition(":")
    people = [row for row in _rows(passwd, 6) if _id(row[3]) is not None]
    groups = _rows(group_file, 4)
    if not (person := _find(name, people)):
        if _id(name) is None:
            raise ValueError(f"/etc/passwd has no user {name!r}")
        person = [name, "", name, "0", "", "/"]
    gid = int(person[3])
    others = {int(row[2]) for row in groups if person[0] in row[3].split(",")}
    if group:
        if not (found := _find(group, groups)) and _id(group) is None:
            raise ValueError(f"/etc/group has no group {group!r}")
        gid, others = int(found[2] if found else group), set()
    return Account(person[0], int(person[2]), gid, tuple(sorted({gid, *others})), person[5] or "/")


def _rows(text: str, least_fields: int) -> list[list[str]]:
    """In both files, the third field is the id."""
    rows = (line.strip().split(":") for line in text.split("\n") if "\0" not in line)
    return [row for row in rows if len(row) >= least_fields and _id(row[2]) is not None]


def _find(key: str, rows: list[list[str]]) -> list[str] | None:
    number = _id(key)
    matches = (row for row in rows if (row[0] == key if number is None else int(row[2]) == number))
    return next(matches, None)


def _id(text: str) -> int | None:
    return int(text) if _NUMBER.fullmatch(text) and int(text) < _NO_ID else None
