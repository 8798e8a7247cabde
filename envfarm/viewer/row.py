"""An `EpisodeRow` in slots, which takes a third of the memory: the viewer holds them all."""

from dataclasses import field, make_dataclass
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field
from pydantic.fields import FieldInfo

from envfarm.runs.rows import EpisodeRow
from envfarm.viewer.causes import cause_of

_Reward = Annotated[float, Field(ge=0, le=1)] | None
_NAMES = tuple(EpisodeRow.model_fields)


def _slot(name: str, info: FieldInfo) -> tuple[str, Any, Any]:
    kind = _Reward if name == "reward" else info.annotation
    if info.is_required():
        return name, kind, field()
    return name, kind, field(default_factory=lambda: info.get_default(call_default_factory=True))


if TYPE_CHECKING:
    Row = EpisodeRow
else:
    _slots = [_slot(name, info) for name, info in EpisodeRow.model_fields.items()]
    Row = make_dataclass("Row", _slots, slots=True, kw_only=True, eq=False)


def row_json(row: Row) -> dict[str, Any]:
    fields = {name: getattr(row, name) for name in _NAMES if name != "task_digest"}
    return fields | {"cause": cause_of(row)}
