"""Finds what a Dockerfile starts when its container does."""

import shlex
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from envfarm.errors import InputError
from envfarm.farm.images.instructions import Fault, Instruction, expanded, split_instructions
from envfarm.inputs import read_text

_ARGV = TypeAdapter(list[str])


@dataclass(frozen=True)
class Launch:
    entrypoint: list[str] = field(default_factory=list)
    command: list[str] = field(default_factory=list)
    user: str | None = None
    shell: tuple[str, ...] = ("/bin/sh", "-c")


def read_launch(path: Path) -> Launch:
    """That of the last stage. What it inherits from another image is not known here."""
    try:
        steps = list(split_instructions(read_text(path)))
    except Fault as fault:
        raise InputError(f"{path}:{fault}") from None
    stages: dict[str, Launch] = {}
    variables: dict[str, str] = {}
    name, launch = "", Launch()
    for step in steps:
        if step.keyword == "FROM":
            stages[name] = launch
            words = step.text.lower().split() or ["-"]
            name, launch = words[2] if len(words) > 2 else "", stages.get(words[0], Launch())
        elif step.keyword == "ENTRYPOINT":
            launch = replace(launch, entrypoint=_argv(step.text, launch))
        elif step.keyword == "CMD":
            launch = replace(launch, command=_argv(step.text, launch))
        elif step.keyword == "SHELL":
            launch = replace(launch, shell=tuple(_argv(step.text, launch)))
        elif step.keyword in ("ARG", "ENV"):
            variables |= {key: expanded(value, variables) for key, value in _assignments(step)}
        elif step.keyword == "USER":
            launch = replace(launch, user=expanded(step.text, variables).replace('"', ""))
    return launch


def _assignments(step: Instruction) -> list[list[str]]:
    # The build reports a quote that is left open.
    with suppress(ValueError):
        words = shlex.split(step.text)
        if step.keyword == "ENV" and words and "=" not in words[0]:
            return [[words[0], " ".join(words[1:])]]
        return [word.split("=", 1) for word in words if "=" in word]
    return []


def _argv(text: str, launch: Launch) -> list[str]:
    with suppress(ValidationError):
        return _ARGV.validate_json(text)
    return [*launch.shell, text]
