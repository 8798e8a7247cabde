"""File names for exported attachments."""

from os.path import splitext


def _fit(stem: str, ending: str, limit: int) -> str:
    return stem[: limit - len(ending)] + ending


def assign_names(titles: list[str], limit: int = 255) -> list[str]:
    """Give each title a name that is safe to create beside the others."""
    names = []
    taken = set()
    for title in titles:
        stem, extension = splitext(title.replace("/", "_"))
        name = _fit(stem, extension, limit)
        number = 1
        while name.lower() in taken:
            number += 1
            name = _fit(stem, f" ({number}){extension}", limit)
        taken.add(name.lower())
        names.append(name)
    return names
