"""Finds what a Dockerfile starts when its container does."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from envfarm.inputs import read_text

_ARGV = TypeAdapter(list[str])
_HEREDOC = re.compile(r"""(?:^|\s)\d?<<-?["']?([A-Za-z_]\w*)""")


@dataclass(frozen=True)
class Launch:
    entrypoint: list[str] = field(default_factory=list)
    command: list[str] = field(default_factory=list)
    user: str | None = None


def read_launch(path: Path) -> Launch:
    """That of the last stage. What it inherits from another image is not known here."""
    stages: dict[str, Launch] = {}
    name, launch = "", Launch()
    for keyword, rest in _instructions(read_text(path)):
        if keyword == "FROM":
            stages[name] = launch
            words = [word for word in rest.lower().split() if not word.startswith("--")] or ["-"]
            name, launch = words[2] if len(words) > 2 else "", stages.get(words[0], Launch())
        elif keyword == "ENTRYPOINT":
            launch = replace(launch, entrypoint=_argv(rest))
        elif keyword == "CMD":
            launch = replace(launch, command=_argv(rest))
        elif keyword == "USER":
            launch = replace(launch, user=rest)
    return launch


def _instructions(text: str) -> Iterator[tuple[str, str]]:
    lines, pieces = iter(text.split("\n")), []
    for line in lines:
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        pieces.append(line.rstrip().removesuffix("\\"))
        if line.rstrip().endswith("\\"):
            continue
        keyword, *rest = "".join(pieces).split(maxsplit=1)
        pieces = []
        yield keyword.upper(), "".join(rest)
        for end in _HEREDOC.findall("".join(rest)):
            next((line for line in lines if line.strip() == end), None)


def _argv(text: str) -> list[str]:
    with suppress(ValidationError):
        return _ARGV.validate_json(text)
    return ["/bin/sh", "-c", text]
