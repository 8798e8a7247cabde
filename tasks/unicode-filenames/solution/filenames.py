"""File names for exported attachments."""

from os.path import splitext
from unicodedata import combining, normalize


def _fit(stem: str, ending: str, limit: int) -> str:
    room = limit - len(ending.encode())
    cut = len(stem.encode()[:room].decode(errors="ignore"))
    while 0 < cut < len(stem) and combining(stem[cut]):
        cut -= 1
    return stem[:cut] + ending


def assign_names(titles: list[str], limit: int = 255) -> list[str]:
    """Give each title a name that is safe to create beside the others."""
    names = []
    taken = set()
    for title in titles:
        stem, extension = splitext(normalize("NFC", title).replace("/", "_"))
        name = _fit(stem, extension, limit)
        number = 1
        while name.casefold() in taken:
            number += 1
            name = _fit(stem, f" ({number}){extension}", limit)
        taken.add(name.casefold())
        names.append(name)
    return names
