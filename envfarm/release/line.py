"""Whose turn it is at which gate, what a verdict leads to, and what may be deleted. No I/O."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from envfarm.config.release import ReleaseConfig
from envfarm.errors import InputError
from envfarm.inputs import suggest
from envfarm.runs.releases import BASE, GATES, Check, Decision, Stage, Standing

LIVE = (Stage.TESTING, Stage.SHARING)

# A candidate that takes the server down with it must not do so for ever.
_MOST_STARTS = 3
_STARTED = "loading it into the server"


@dataclass(frozen=True)
class Verdict:
    """`open` says how far a gate has got, and `stalled` that the fault is not the model's.

    `void` takes back the gates that it has passed.
    """

    kind: Literal["pass", "fail", "undecided", "open", "stalled", "void"]
    reason: str
    evidence: Sequence[Check] = ()


@dataclass(frozen=True)
class Turn:
    candidate: str
    stage: Stage
    against: str

    def decide(self, stage: Stage, reason: str, evidence: Sequence[Check] = ()) -> Decision:
        return Decision(
            candidate=self.candidate,
            stage=stage,
            reason=reason,
            against=self.against,
            evidence=[*evidence],
        )


def gates_of(config: ReleaseConfig) -> list[Stage]:
    wanted = (config.quantize, config.evaluation, config.test_route, True)
    return [gate for gate, is_on in zip(GATES, wanted, strict=True) if is_on]


def turn_in(found: Standing) -> Turn | None:
    for candidate in found.at(*GATES) or found.at(Stage.WAITING):
        last = found.latest[candidate]
        # What it has shown against another model says nothing of this one.
        stage = last.stage if last.against == found.current else Stage.WAITING
        return Turn(candidate, stage, found.current)
    return None


def after(turn: Turn, verdict: Verdict, found: Standing, gates: Sequence[Stage]) -> Decision:
    reason, stage = verdict.reason, turn.stage
    newer = [id_ for id_ in found.at(Stage.WAITING) if id_ != turn.candidate]
    match verdict.kind:
        case "pass":
            order = [*Stage]
            later = (gate for gate in gates if order.index(gate) > order.index(turn.stage))
            stage = next(later, Stage.PROMOTED)
        case "fail":
            stage = Stage.ROLLED_BACK if turn.stage in LIVE else Stage.REJECTED
        case "undecided":
            stage = Stage.UNDECIDED
        case "void":
            stage = gates[0]
        case "stalled" if newer:
            stage, reason = Stage.SUPERSEDED, f"{newer[0]} came while it was held up: {reason}"
        case "stalled":
            reason = f"held up through no fault of its own, and will be tried again: {reason}"
    return turn.decide(stage, reason, verdict.evidence)


def on_starting(turn: Turn, found: Standing) -> Verdict:
    """Before a server loads a candidate."""
    own = (d for d in found.decisions if (d.candidate, d.against) == (turn.candidate, turn.against))
    if sum(decision.reason == _STARTED for decision in own) >= _MOST_STARTS:
        return Verdict("undecided", f"it was loaded {_MOST_STARTS} times with no verdict")
    return Verdict("open", _STARTED)


def withdrawal(found: Standing, id_: str | None) -> Decision:
    """What `envfarm release rollback` decides."""
    choices = [*found.promoted[1:][-1:], *found.at(Stage.WAITING, *GATES)]
    if not choices:
        raise InputError("nothing to roll back: no model is promoted, and none is in the gates")
    if id_ is None and len(choices) > 1:
        named = (f"{each} ({found.fates[each]})" for each in choices)
        raise InputError(f"name the one to roll back: {', '.join(named)}")
    if id_ is not None and id_ not in choices:
        raise InputError(f"'{id_}' is neither current nor in the gates{suggest(id_, choices)}")
    turn = Turn(id_ or choices[0], Stage.ROLLED_BACK, found.current)
    return turn.decide(Stage.ROLLED_BACK, "by `envfarm release rollback`")


def obsolete(found: Standing, keep: int) -> set[str]:
    """The candidates whose files may go."""
    ends = Stage.REJECTED, Stage.ROLLED_BACK, Stage.UNDECIDED
    # By when they ended, so that a rollback does not delete the model that it undoes.
    failed = [decision.candidate for decision in found.decisions if decision.stage in ends]
    return {*found.at(Stage.SUPERSEDED), *failed[:-keep], *found.promoted[: -keep - 1]} - {BASE}
