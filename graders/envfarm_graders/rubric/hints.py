"""Puts a failed criterion's hint on the turn at which the judge finds the fault.

That is a question of its own, asked after the verdicts, so that hints cannot change a score.
"""

from collections.abc import Sequence

from envfarm import Attempt, Hint, Score
from envfarm.episode import Status
from envfarm.errors import ModelError
from envfarm_graders.rubric.evidence import Evidence
from envfarm_graders.rubric.judge import Judge
from envfarm_graders.rubric.replies import Verdict


async def with_hints(
    score: Score, verdicts: Sequence[Verdict], judge: Judge, evidence: Evidence, attempt: Attempt
) -> Score:
    judged = zip(judge.criteria, verdicts, strict=True)
    failed = [c for c, verdict in judged if c.hint and c.fails_at(verdict.value)]
    acted = [number for number, turn in attempt.episode.turns_in_time if not turn.is_summary]
    if not (failed and acted):
        return score
    try:
        calls = await judge.faults(failed, evidence)
    except ModelError as error:
        return score.model_copy(update={"reason": f"{score.reason}; no hints, as {error}"})
    # Where a limit ended the episode, the last turn was no decision to stop, and may be faultless.
    stop = acted[-1:] if attempt.episode.status is Status.FINISHED else []
    turns = dict(enumerate([*evidence.turns, *stop], 1))
    hints = [
        Hint(turn=turns[call], text=criterion.hint)
        for criterion, call in zip(failed, calls, strict=True)
        if call in turns and criterion.hint
    ]
    return score.model_copy(update={"hints": hints})
