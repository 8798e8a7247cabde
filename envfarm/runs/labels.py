"""Compares graders' checks, such as a rubric's criteria, with a file of labels."""

import unicodedata
from collections import Counter
from collections.abc import Container
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import BaseModel, Field

from envfarm.episode import Check
from envfarm.errors import InputError
from envfarm.inputs import read_jsonl, validate
from envfarm.runs.regrades import RegradeRow


class _Label(BaseModel):
    """Other keys, such as a note, are passed over."""

    episode: str = Field(min_length=1)
    criterion: str = Field(min_length=1)
    met: bool


@dataclass
class Agreement:
    criterion: str
    labels: int = 0
    pairs: Counter[tuple[bool, bool]] = field(default_factory=Counter)
    """By the label, and then the verdict."""
    disagreeing: list[str] = field(default_factory=list)
    ambiguous: int = 0
    """Labels that fit several checks, and so were compared with none."""
    candidates: set[str] = field(default_factory=set)

    @property
    def rate(self) -> float | None:
        total = self.pairs.total()
        return (self.pairs[True, True] + self.pairs[False, False]) / total if total else None

    @property
    def kappa(self) -> float | None:
        """Cohen's: 0 for a grader that agrees only by chance. None if both never vary."""
        both, neither = self.pairs[True, True], self.pairs[False, False]
        missed, wrongly = self.pairs[True, False], self.pairs[False, True]
        spread = (both + wrongly) * (wrongly + neither) + (both + missed) * (missed + neither)
        return 2 * (both * neither - missed * wrongly) / spread if spread else None


class Labels:
    def __init__(self, path: Path, episodes: Container[str]) -> None:
        self.agreements: dict[str, Agreement] = {}
        self.names_seen: set[str] = set()
        self._by_episode: dict[str, dict[str, bool]] = {}
        for place, row in read_jsonl(path):
            self._read(place, validate(_Label, row, place), episodes)
        if not self.agreements:
            raise InputError(f"{path}: holds no labels")

    def _read(self, place: str, label: _Label, episodes: Container[str]) -> None:
        if (episode := label.episode.strip().lower()) not in episodes:
            raise InputError(f"{place}: episode: the run has no {label.episode[:100]!r}")
        known, key = self._by_episode.setdefault(episode, {}), _key(label.criterion)
        if key not in known:
            known[key] = label.met
            self.agreements.setdefault(key, Agreement(label.criterion.strip())).labels += 1
        elif known[key] != label.met:
            raise InputError(f"{place}: met: contradicts an earlier label for this criterion")

    def compare(self, row: RegradeRow) -> None:
        waiting = self._by_episode.pop(row.id.lower(), {})
        checks = _checks_by_key(row) if waiting else {}
        self.names_seen.update(check.name for found in checks.values() for _, check in found)
        for key, label in waiting.items():
            agreement, found = self.agreements[key], checks.get(key, [])
            if len(found) > 1:
                agreement.ambiguous += 1
                agreement.candidates.update(name for name, _ in found)
            elif found:
                agreement.pairs[label, verdict := found[0][1].value > 0.5] += 1
                agreement.disagreeing += [row.id] * (label != verdict)


def _checks_by_key(row: RegradeRow) -> dict[str, list[tuple[str, Check]]]:
    """Each check, with its full name, under both that and its own."""
    checks: dict[str, list[tuple[str, Check]]] = {}
    for number, grade in enumerate(row.grades):
        for check in grade.score.checks if grade.score else ():
            full_name = f"graders[{number}].{check.name}"
            # After an error some grades are missing, so their places say nothing.
            for name in (check.name,) if row.error else (check.name, full_name):
                checks.setdefault(_key(name), []).append((full_name, check))
    return checks


def _key(criterion: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", criterion).casefold().split())
