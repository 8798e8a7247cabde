"""The user's own settings for tasks that another project wrote, kept in a file beside them."""

import logging
import os
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

from envfarm.errors import InputError
from envfarm.formats.shelves import Placed
from envfarm.inputs import read_toml, validate
from envfarm.network_rules import EVERYWHERE
from envfarm.task import Task, TaskSettings

_log = logging.getLogger(__name__)

OVERRIDES = "envfarm-overrides.toml"

Fields = dict[str, Any]
"""Those of a `Task`, not yet validated."""

_ADDED_TO = ("tags", "setup", "services", "graders", "visible")
_MERGED = ("env", "network")


def finish(fields: Fields, source: object, folders: Iterable[Path]) -> Placed:
    """The overrides in each folder win over those before it. A later fault may lie in any file."""
    place = str(source)
    asked = fields.get("network", {})
    for folder in folders:
        if os.path.lexists(folder / OVERRIDES):
            fields = _overridden(fields, folder / OVERRIDES)
            place += f" with {folder / OVERRIDES}"
    task = validate(Task, fields, place)
    if any(EVERYWHERE in rules and asked.get(stage) is rules for stage, rules in _stages(fields)):
        _warn_of_open_egress()
    return place, task


def _stages(fields: Fields) -> Iterable[tuple[str, list[str]]]:
    return dict(fields.get("network", {})).items()


def _overridden(fields: Fields, path: Path) -> Fields:
    given = read_toml(path)
    if not isinstance(grader := given.pop("grader", {}), dict):
        raise InputError(f"{path}: grader: should be a table of keys for the task's own grader")
    checked = validate(TaskSettings, {"graders": fields["graders"], **given}, path)
    fields = fields | {"graders": [fields["graders"][0] | grader, *fields["graders"][1:]]}
    for key, value in checked.model_dump(include=set(given), exclude_unset=True).items():
        if key in _ADDED_TO:
            value = [*fields.get(key, ()), *value]
        elif key in _MERGED:
            value = fields.get(key, {}) | value
        fields[key] = value
    return fields


@cache
def _warn_of_open_egress() -> None:
    _log.warning(
        "tasks that ask for the internet (tag network:public) get open egress; "
        "to limit it, set [network] in %s",
        OVERRIDES,
    )
