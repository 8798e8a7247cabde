"""The kinds of value that the config's tables share."""

import re
from typing import Annotated

from pydantic import AfterValidator, ConfigDict, Field

from envfarm.inputs import Strict, matching

Count = Annotated[int, Field(ge=1, le=10**9)]
Name = Annotated[str, Field(min_length=1)]
Positive = Annotated[float, Field(gt=0)]
Cost = Annotated[float, Field(ge=0, le=1)]
Device = Annotated[str, matching(r"auto|cpu|cuda(:(0|[1-9][0-9]?))?", "auto, cpu, cuda or cuda:N")]


def _is_not_the_key(name: str) -> str:
    """Unlike `matching`, it does not quote what it refuses."""
    if not re.fullmatch("[A-Z_][A-Z0-9_]*", name):
        raise ValueError("should be the name of a variable, in capitals, and not the key")
    return name


KeyVariable = Annotated[Name, AfterValidator(_is_not_the_key)]


class Table(Strict):
    # TOML has types, so `turns = true` or `steps = "3"` is a mistake and not a spelling.
    model_config = ConfigDict(strict=True)
