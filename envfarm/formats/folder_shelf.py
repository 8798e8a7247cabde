"""The task folders in a folder, in the order of their names."""

import logging
import os
from collections.abc import Callable
from pathlib import Path

from envfarm.formats.shelves import Placed, Shelf, refuse_too_many
from envfarm.formats.task_folder import SETTINGS, is_task_folder
from envfarm.inputs import unreadable

_log = logging.getLogger(__name__)

_LEFT_BY_TOOLS = ("__pycache__", "__MACOSX")


class FolderShelf(Shelf):
    """Looks into one folder at each step, as 100,000 take many seconds on a cold disk."""

    def __init__(self, parent: Path, load: Callable[[Path], Placed]) -> None:
        super().__init__(0, lambda index: load(parent / self._found[index]))
        with os.scandir(parent) as entries:
            names = [entry.name for entry in entries if entry.name[0] != "." and entry.is_dir()]
        refuse_too_many(parent, len(names))
        self.is_whole = not names
        self._parent = parent
        self._unseen = sorted(names, reverse=True)
        self._found: list[str] = []
        self._others: list[str] = []

    def advance(self) -> None:
        if self.is_whole:
            return
        name = self._unseen[-1]
        try:
            if is_task_folder(self._parent / name):
                self._found.append(name)
            elif name not in _LEFT_BY_TOOLS:
                self._others.append(name)
        except OSError as error:
            raise unreadable(self._parent / name, error) from None
        self._unseen.pop()
        self.count, self.is_whole = len(self._found), not self._unseen
        if self.is_whole and self._found and (others := self._others):
            shown = ", ".join(others[:5]) + f" and {len(others) - 5} more" * (len(others) > 5)
            _log.warning("%s: passing over folders with no %s: %s", self._parent, SETTINGS, shown)
