"""What is worth a look: the signs of a reward that may be wrong."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean

from envfarm.episode import Grade, Score
from envfarm.runs.rows import EpisodeRow, Flag, Phase

_TESTS = ("pytest", "command", "cases", "harbor", "swe")
_GUARDS = ("diff", "swe")
_WIDEST_AGREEMENT = 0.5

_WINDOW_STEPS, _WINDOW_EPISODES = 4, 16
_LEAST_JUMP = 0.5
# Four rollouts that fail and then four that pass just clear it.
_LEAST_Z = 2.8
_MOST_FALSE_ALARMS = 0.05


def scores_of(grades: Sequence[Grade]) -> dict[str, float | None]:
    """By grader, with None for one that was skipped. A second `pytest` is `pytest#2`."""
    uses: Counter[str] = Counter()
    scores = {}
    for grade in grades:
        uses[grade.grader] += 1
        name = grade.grader + f"#{uses[grade.grader]}" * (uses[grade.grader] > 1)
        scores[name] = grade.score.value if grade.score else None
    return scores


def flags_of(grades: Sequence[Grade]) -> list[Flag]:
    scored = [(grade, grade.score) for grade in grades if grade.score]
    signs = {
        Flag.DISAGREEMENT: _disagree(scored),
        Flag.PROTECTED: any(
            grade.grader in _GUARDS and check.name == "protected" and not check.value
            for grade, score in scored
            for check in score.checks
        ),
    }
    return [flag for flag, is_raised in signs.items() if is_raised]


def _disagree(scored: Sequence[tuple[Grade, Score]]) -> bool:
    judges = [_alone(score) for grade, score in scored if grade.is_judge]
    tests = [score.value for grade, score in scored if grade.grader in _TESTS]
    # Where there are no built-in tests, a plugin does their job.
    tests = tests or [s.value for g, s in scored if not g.is_judge and g.grader not in _GUARDS]
    return bool(judges and tests) and abs(fmean(judges) - fmean(tests)) > _WIDEST_AGREEMENT


def _alone(score: Score) -> float:
    """An attempt that loses to better rivals may be right."""
    return score.value if score.unranked is None else score.unranked


@dataclass(frozen=True)
class Jump:
    """A task's mean reward over the few steps that had it before `step`, and from `step` on."""

    task: str
    phase: Phase
    step: int
    before: float
    after: float
    episodes_before: int
    episodes_after: int

    @property
    def z(self) -> float:
        """The change in standard errors, at the most that rewards with this mean could vary."""
        few, more = self.episodes_before, self.episodes_after
        mean = (self.before * few + self.after * more) / (few + more)
        return abs(self.after - self.before) / math.sqrt(mean * (1 - mean) * (1 / few + 1 / more))


def jumps(rows: Iterable[EpisodeRow]) -> list[Jump]:
    """The clearest jump or drop of each task that has one, the clearest first."""
    tasks: dict[tuple[str, Phase], dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        if row.step is not None and row.reward is not None:
            tasks[row.task, row.phase][row.step].append(row.reward)
    found = (
        max(_changes(*key, steps), key=lambda jump: jump.z, default=None)
        for key, steps in tasks.items()
    )
    return sorted((jump for jump in found if jump), key=lambda jump: -jump.z)


def _changes(task: str, phase: Phase, rewards: dict[int, list[float]]) -> Iterator[Jump]:
    steps = sorted(rewards)
    totals, counts = [sum(rewards[s]) for s in steps], [len(rewards[s]) for s in steps]
    width = max(_WINDOW_STEPS, math.ceil(_WINDOW_EPISODES / fmean(counts)))
    # Each step is another chance for luck to pass as a jump, so a long history needs a clearer one.
    least_z = max(_LEAST_Z, -NormalDist().inv_cdf(_MOST_FALSE_ALARMS / 2 / len(steps)))
    for split in range(1, len(steps)):
        sides = slice(max(0, split - width), split), slice(split, split + width)
        earlier, later = (sum(counts[side]) for side in sides)
        before, after = sum(totals[sides[0]]) / earlier, sum(totals[sides[1]]) / later
        if abs(after - before) >= _LEAST_JUMP:
            jump = Jump(task, phase, steps[split], before, after, earlier, later)
            if jump.z >= least_z:
                yield jump
