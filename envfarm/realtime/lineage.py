"""The learner's checkpoints, and how they relate to the models that the gate knows."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from envfarm.runs.releases import GATES, Stage, Standing
from envfarm.serving.feedback_log import Update


class Lineage:
    """As of one moment. A candidate's id is a number and the name of the update that made it."""

    def __init__(self, folder: Path, standing: Standing, updates: Sequence[Update]) -> None:
        self._folder, self._standing = folder, standing
        ids = {id_.partition("-")[2]: id_ for id_ in standing.fates}
        self._made = {ids[each.name]: each for each in updates if each.name in ids}
        self.current = standing.current
        own = self._made.get(self.current)
        self.checkpoint = folder / own.name if own and (folder / own.name).is_dir() else None
        """The current model with its optimiser's state, if the learner has that."""
        self.root = own.root if own and self.checkpoint else self.current
        self.family = {self.root, *(id_ for id_, u in self._made.items() if u.root == self.root)}
        owed = (u for u in updates[-1:] if u.name not in ids and u.parent == self.current)
        self.owed = next((update for update in owed if (folder / update.name).is_dir()), None)
        """An update that is made, but not yet handed over."""
        undone, open_ = standing.at(Stage.ROLLED_BACK), standing.at(Stage.WAITING, *GATES)
        self.orphans = {
            id_: u.parent for id_, u in self._made.items() if id_ in open_ and u.parent in undone
        }
        """Each candidate still to be decided whose parent was rolled back, with that parent."""

    def root_folder(self) -> Path | None:
        """None for the base. Another is copied, as the gate deletes it once it is old."""
        if (source := self._standing.checkpoint(self.root)) is None:
            return None
        if not (copy := self._folder / self.root).exists():
            shutil.copytree(source, self._scratch()).rename(copy)
        return copy

    def prune(self) -> None:
        """Keeps what the current model needs, and the one before, to which it may roll back."""
        wanted = self._standing.promoted[-2:]
        updates = [*filter(None, [self.owed, *map(self._made.get, wanted)])]
        kept = {*wanted, *(name for each in updates for name in (each.name, each.root))}
        self._scratch()
        for path in [*self._folder.iterdir()]:
            if path.name not in kept and path.is_dir():
                path.rename(self._scratch())  # So that no half of a checkpoint keeps its name.
        self._scratch()

    def _scratch(self) -> Path:
        """Cleared."""
        shutil.rmtree(scratch := self._folder / ".scratch", ignore_errors=True)
        return scratch
