"""Picks episodes by the filters that a user types, in a flag or in the viewer."""

import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple, Self, TypeVar

from envfarm.episode import Status
from envfarm.errors import InputError
from envfarm.inputs import suggest
from envfarm.runs.episode_files import files_of
from envfarm.runs.rows import EpisodeRow, Flag, Phase

MOST_FILTER_CHARS = 1000

_COMPARISON = re.compile(r"(<=|>=|<|>|==?|)(.*)", re.DOTALL)
# What the policy, its tools and its graders wrote. The instruction would match a whole task.
_SEARCHED = ("turns", "grades", "error", "forfeit")

ChoiceT = TypeVar("ChoiceT", bound=StrEnum)


class Range(NamedTuple):
    """Both ends are in it."""

    low: float
    high: float

    def holds(self, value: float | None) -> bool:
        return value is not None and self.low <= value <= self.high


@dataclass(frozen=True)
class Selection:
    """An episode must pass every filter that is set."""

    task: str = ""
    step: Range | None = None
    phase: frozenset[Phase] = frozenset()
    status: frozenset[Status] = frozenset()
    reward: Range | None = None
    flag: frozenset[Flag] = frozenset()
    text: str = ""

    @classmethod
    def parse(
        cls,
        *,
        task: str | None = None,
        step: str | None = None,
        phase: str | None = None,
        status: str | None = None,
        reward: str | None = None,
        flag: str | None = None,
        text: str | None = None,
    ) -> Self:
        """`task` is a name or a glob. `step` and `reward` are `3`, `3..9`, `3..`, `<3` or `>=3`.

        `phase`, `status` and `flag` take several choices between commas. An `InputError`'s message
        starts with the filter's name.
        """
        return cls(
            task=_short("task", task).strip(),
            step=_range("step", step),
            phase=_choices("phase", phase, Phase),
            status=_choices("status", status, Status),
            reward=_range("reward", reward),
            flag=_choices("flag", flag, Flag),
            text=_short("text", text).lower(),
        )

    def admits(self, row: EpisodeRow) -> bool:
        """By every filter but `text`, which needs the files."""
        return (
            (not self.task or row.task == self.task or fnmatchcase(row.task, self.task))
            and (not self.step or self.step.holds(row.step))
            and (not self.phase or row.phase in self.phase)
            and (not self.status or row.status in self.status)
            and (not self.reward or self.reward.holds(row.reward))
            and (not self.flag or not self.flag.isdisjoint(row.flags))
        )

    def finds_text(self, run: Path, row: EpisodeRow) -> bool:
        """In any letter case, in its id, turns, grades, error or diff. Files may be missing."""
        if self.text in f"{row.id}\0{row.error or ''}".lower():
            return True
        transcript, _, diff = files_of(run, row.id)
        with suppress(OSError, ValueError, RecursionError):
            return self._is_in_transcript(transcript.read_bytes()) or (
                self.text in diff.read_text("utf-8", "replace").lower()
            )
        return False

    def _is_in_transcript(self, stored: bytes) -> bool:
        # Parsing costs twenty times what this does, and most transcripts are no match.
        if self.text.isascii() and json.dumps(self.text)[1:-1].encode() not in stored.lower():
            return False
        fields = json.loads(stored)
        searched = [fields.get(key) for key in _SEARCHED] if isinstance(fields, dict) else []
        return any(self.text in text.lower() for text in _strings(searched))


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _strings(inner)


def _short(name: str, typed: str | None) -> str:
    if len(typed := typed or "") > MOST_FILTER_CHARS:
        raise InputError(f"{name}: longer than the limit of {MOST_FILTER_CHARS:,} characters")
    return typed


def _choices(name: str, typed: str | None, kind: type[ChoiceT]) -> frozenset[ChoiceT]:
    words = _short(name, typed).lower().replace(",", " ").split()
    if unknown := [word for word in words if word not in list(kind)]:
        raise InputError(f"{name}: there is no {unknown[0]!r}{suggest(unknown[0], kind)}")
    return frozenset(map(kind, words))


def _range(name: str, typed: str | None) -> Range | None:
    if not (typed := _short(name, typed).strip()):
        return None
    try:
        found = _bounds(typed)
    except ValueError:
        raise InputError(
            f"{name}: should be a number, LOW..HIGH, or a bound such as <1 or >=1 (got {typed!r})"
        ) from None
    if found.low > found.high:
        raise InputError(f"{name}: {typed!r} ends before it starts")
    return found


def _bounds(typed: str) -> Range:
    if ".." in typed:
        low, _, high = typed.partition("..")
        return Range(_number(low) if low else -math.inf, _number(high) if high else math.inf)
    _, sign, rest, _ = _COMPARISON.split(typed, maxsplit=1)
    value = _number(rest)
    return {
        "<": Range(-math.inf, math.nextafter(value, -math.inf)),
        "<=": Range(-math.inf, value),
        ">": Range(math.nextafter(value, math.inf), math.inf),
        ">=": Range(value, math.inf),
    }.get(sign, Range(value, value))


def _number(typed: str) -> float:
    if not math.isfinite(value := float(typed)):
        raise ValueError(typed)
    return value
