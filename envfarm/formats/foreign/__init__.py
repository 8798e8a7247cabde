"""Reads the tasks of other projects: Harbor, Terminal-Bench, SWE-bench and SWE-smith.

Each key of theirs is honoured, is only a description, or is refused by name.
"""

import os
from pathlib import Path

from envfarm.errors import InputError
from envfarm.formats.foreign import harbor, terminal_bench
from envfarm.formats.foreign.harbor_config import HarborConfig
from envfarm.formats.foreign.overrides import finish
from envfarm.formats.foreign.swe import row_fields
from envfarm.formats.shelves import Placed
from envfarm.inputs import read_toml
from envfarm.task import TaskSettings

__all__ = ["is_foreign_folder", "is_foreign_row", "load_foreign_folder", "load_foreign_row"]

_ROW_KEYS = ("instance_id", "problem_statement", "FAIL_TO_PASS")


def is_foreign_folder(folder: Path) -> bool:
    """Both Harbor and envfarm have a task.toml, so its keys decide, and failing that the layout."""
    if not os.path.lexists(folder / harbor.SETTINGS):
        return os.path.lexists(folder / terminal_bench.SETTINGS)
    try:
        keys = read_toml(folder / harbor.SETTINGS).keys()
    except InputError:
        # Either reader reports this in the same words.
        return False
    if "graders" in keys:
        return False
    theirs, ours = keys & HarborConfig.model_fields, keys & TaskSettings.model_fields
    # Nearly every Harbor task has this table too.
    ours.discard("agent")
    if "environment" in keys or "verifier" in keys or len(theirs) > len(ours):
        return not (folder / "workspace").is_dir() or not ours
    return (folder / "environment").is_dir()


def load_foreign_folder(folder: Path) -> Placed:
    layout = harbor if os.path.lexists(folder / harbor.SETTINGS) else terminal_bench
    whole = Path(os.path.abspath(folder))
    fields = layout.task_fields(folder) | {"name": whole.name}
    return finish(fields, folder / layout.SETTINGS, [whole.parent, folder])


def is_foreign_row(row: object) -> bool:
    return isinstance(row, dict) and "graders" not in row and any(key in row for key in _ROW_KEYS)


def load_foreign_row(row: object, place: str) -> Placed:
    """`place` is `PATH:LINE`."""
    return finish(row_fields(row, place), place, [Path(place.rpartition(":")[0]).parent])
