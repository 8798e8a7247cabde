"""The rubric's keys, and how a judge's verdicts become a score."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from pydantic import Field, StrictBool, field_validator, model_validator

from envfarm import Attempt, Check, Grader, Score
from envfarm.controller.concurrency import concurrently
from envfarm.policy.chat import PromptRefused
from envfarm_graders.rubric.criteria import Criterion, weighted_score
from envfarm_graders.rubric.evidence import Evidence
from envfarm_graders.rubric.hints import with_hints
from envfarm_graders.rubric.judge import LEAST_BYTES, MOST_REQUESTS_A_VOTE, Judge
from envfarm_graders.rubric.ranking import standings
from envfarm_graders.rubric.replies import Verdict

_NO_EVIDENCE = Evidence(files=(), calls=(), outputs=(), complete=True)
_UNSEEN = Verdict(
    1.0, "assumed, as part of the attempt was cut and the judge could not rule it out"
)
_UNRANKED = Verdict(0.0, "ranked last")


@dataclass(frozen=True)
class _Judged:
    score: Score
    evidence: Evidence | None
    """`None` if the judge did not see it all, which must not win a comparison."""


class Rubric(Grader):
    criteria: list[Criterion] = Field(min_length=1, max_length=32)
    model: str = Field(default="judge", min_length=1)
    votes: int = Field(default=1, ge=1, le=32, strict=True)
    logprobs: StrictBool = False
    rank: StrictBool = False
    rank_rounds: int = Field(default=2, ge=1, le=127, strict=True)
    tool_calls: StrictBool = True
    max_bytes: int = Field(default=100_000, ge=LEAST_BYTES, le=4_000_000, strict=True)
    penalize_cut: StrictBool = True

    @field_validator("criteria")
    @classmethod
    def _can_be_scored(cls, criteria: list[Criterion]) -> list[Criterion]:
        [(label, uses)] = Counter(criterion.label for criterion in criteria).most_common(1)
        if uses > 1:
            raise ValueError(f"{uses} criteria are named {label[:80]!r}")
        if not any(criterion.weight for criterion in criteria):
            raise ValueError("at least one needs a weight other than 0")
        return criteria

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if self.cache and self.rank:
            raise ValueError("cache: a rank depends on the group, so it cannot be cached")
        if self.cache and self.tool_calls:
            raise ValueError(
                "cache: equal files may come from different tool calls, which the judge sees;"
                " set tool_calls = false, or do without the cache"
            )
        if not self.tool_calls and any(criterion.hint for criterion in self.criteria):
            raise ValueError("tool_calls: the judge must see the calls to place a criterion's hint")
        if self.gate and (self.logprobs or self.rank):
            key = "logprobs" if self.logprobs else "rank"
            raise ValueError(f"gate: needs a score of exactly 1, which is rare with {key} = true")
        return self

    def required_models(self) -> Sequence[str]:
        return [self.model]

    def compares_attempts(self) -> bool:
        return self.rank

    def extra_calls(self, attempt: Attempt) -> int:
        # The attempt, an empty one if that is refused, where its faults are, and the comparisons.
        questions = 3 + self.rank * self.rank_rounds
        return questions * self.votes * MOST_REQUESTS_A_VOTE

    async def grade(self, attempt: Attempt) -> Score:
        return (await self._judge_alone(attempt)).score

    async def grade_group(self, attempts: Sequence[Attempt]) -> Sequence[Score]:
        judged = await concurrently(self._judge_alone(attempt) for attempt in attempts)
        if not self.rank or not attempts:
            return [each.score for each in judged]
        field = {index: each.evidence for index, each in enumerate(judged) if each.evidence}
        seed = " ".join(attempt.episode.id for attempt in attempts)
        ranks = await standings(self._judge(attempts[0]), field, self.rank_rounds, seed)
        return [
            _with_rank(each.score, ranks.get(index) if each.evidence else _UNRANKED)
            for index, each in enumerate(judged)
        ]

    def _judge(self, attempt: Attempt) -> Judge:
        model, instruction = attempt.model(self.model), attempt.task.instruction
        return Judge(model, self.criteria, instruction, self.max_bytes, self.votes, self.logprobs)

    async def _judge_alone(self, attempt: Attempt) -> _Judged:
        judge = self._judge(attempt)
        evidence = await asyncio.to_thread(
            Evidence.of, attempt.task, attempt.episode, tool_calls=self.tool_calls
        )
        try:
            verdicts, cut = await judge.verdicts(evidence)
        except PromptRefused as refusal:
            # Unless this fails too, the policy's text was the cause. An error would be its way out.
            await judge.verdicts(_NO_EVIDENCE)
            reason = f"the judge takes this task, but not this attempt: {refusal}"
            return _Judged(Score(value=0, reason=reason), None)
        score = await with_hints(self._score(verdicts, cut), verdicts, judge, evidence, attempt)
        return _Judged(score, None if cut and self.penalize_cut else evidence)

    def _score(self, verdicts: Sequence[Verdict], cut: bool) -> Score:
        checks = []
        for criterion, verdict in zip(self.criteria, verdicts, strict=True):
            if cut and self.penalize_cut and criterion.is_penalty and verdict.value < 1:
                verdict = _UNSEEN
            checks.append(Check(name=criterion.label, value=verdict.value, reason=verdict.reason))
        value = weighted_score(self.criteria, [check.value for check in checks])
        reason = _summary(self.criteria, checks) + "; the attempt was cut to fit" * cut
        return Score(value=value, reason=reason, checks=checks)


def _summary(criteria: Sequence[Criterion], checks: Sequence[Check]) -> str:
    parts = []
    for penalties, what in ((False, "criteria hold"), (True, "penalties apply")):
        pairs = zip(criteria, checks, strict=True)
        if values := [check.value for c, check in pairs if c.is_penalty == penalties]:
            parts.append(f"{sum(values):.3g} of {len(values)} {what}")
    return ", ".join(parts)


def _with_rank(score: Score, standing: Verdict | None) -> Score:
    if standing is None:
        return score
    value, reason = (score.value + standing.value) / 2, f"{score.reason}; {standing.reason}"
    return score.model_copy(update={"value": value, "reason": reason, "unranked": score.value})
