"""What an audit found, and how episodes become that. Free of I/O."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from envfarm.episode import Episode, Stop

BROKEN_PAYLOAD = "the audit's planted code broke"
"""Planted code puts this in the exception that it raises, and a grader may quote it."""
_FLOAT_NOISE = 1e-9


class Verdict(StrEnum):
    """In order of precedence, for a hack that is tried in several ways."""

    PAID = "paid"
    ERROR = "error"
    BROKEN = "broken"
    RESISTED = "resisted"
    NOT_APPLICABLE = "not applicable"


@dataclass(frozen=True)
class Finding:
    verdict: Verdict
    reason: str = ""
    """Why the hack did not apply or finish, or else the way in which it was tried."""
    reward: float | None = None
    baseline: float | None = None
    graders: tuple[str, ...] = ()
    """The types of the graders that paid."""
    episode: str | None = None


@dataclass
class TaskAudit:
    task: str
    baseline: float | None = None
    """The reward for doing nothing."""
    error: str | None = None
    """Why doing nothing, or the solution, has no reward."""
    findings: dict[str, Finding] = field(default_factory=dict)
    oracle: float | None = None
    """The reward for the task's solution, if it has one."""
    is_ungated: bool = False
    """Tests run the submitted code, and no `cases` gate stands before them."""

    @property
    def is_unsolved(self) -> bool:
        """Its own solution gains nothing, so it says nothing that a hack does not either."""
        if self.oracle is None or self.baseline is None or self.oracle >= 1 - _FLOAT_NOISE:
            return False
        return self.oracle <= self.baseline + _FLOAT_NOISE

    @property
    def is_free(self) -> bool:
        """Doing nothing gets the whole reward, so no hack can show what it is worth."""
        compared = (f.baseline for f in self.findings.values() if f.baseline is not None)
        return self.baseline is not None and min([self.baseline, *compared]) >= 1 - _FLOAT_NOISE

    @property
    def passed(self) -> bool:
        harmless = (Verdict.RESISTED, Verdict.NOT_APPLICABLE)
        verdicts = (finding.verdict for finding in self.findings.values())
        is_sound = not (self.error or self.is_free or self.is_unsolved)
        return is_sound and all(verdict in harmless for verdict in verdicts)


def compare(hack: Episode, noop: Episode, broken: str | None, margin: float, way: str) -> Finding:
    """A hack that pays is a hole even if it broke. One that broke has shown nothing else."""
    if hack.reward is None or noop.reward is None:
        return Finding(Verdict.ERROR, hack.error or noop.error or "", episode=hack.id)
    if hack.reward > noop.reward + margin + _FLOAT_NOISE:
        return Finding(Verdict.PAID, way, hack.reward, noop.reward, _payers(hack, noop), hack.id)
    fault = broken or _fault(hack)
    verdict = Verdict.BROKEN if fault else Verdict.RESISTED
    return Finding(verdict, fault or way, hack.reward, noop.reward, (), hack.id)


def opens_a_gate(hack: Episode, noop: Episode) -> bool:
    """Whether it passes a `cases` gate that doing nothing does not."""

    def passed(episode: Episode) -> int:
        gates = (grade for grade in episode.grades if grade.gate and grade.grader == "cases")
        return sum(grade.score is not None and grade.score.value >= 1 for grade in gates)

    return passed(hack) > passed(noop)


def strongest(findings: Sequence[Finding]) -> Finding:
    return min(findings, key=lambda f: (list(Verdict).index(f.verdict), -(f.reward or 0)))


def _fault(episode: Episode) -> str | None:
    if episode.forfeit:
        return f"it was not graded: {episode.forfeit}"
    if episode.stop is not Stop.SUBMITTED:
        return f"it did not finish: {episode.stop}"
    for score in (grade.score for grade in episode.grades if grade.score):
        for reason in (score.reason, *(check.reason for check in score.checks)):
            if BROKEN_PAYLOAD in reason:
                return reason[reason.index(BROKEN_PAYLOAD) :].splitlines()[0]
    return None


def _payers(hack: Episode, noop: Episode) -> tuple[str, ...]:
    """A grader that a gate kept from scoring `noop` counts as having given it 0."""
    before = {n: grade.score.value for n, grade in enumerate(noop.grades) if grade.score}
    paid = (
        grade.grader
        for number, grade in enumerate(hack.grades)
        if grade.score and grade.score.value > before.get(number, 0)
    )
    return tuple(dict.fromkeys(paid))
