"""The evidence from live requests, for one gate. No I/O.

It is looked at once both sides have enough, and again each time that doubles. Look k takes
1/(k(k+1)) of the risk, so however many there are, all their intervals hold together at 95%.
"""

from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from envfarm.config.release import ReleaseConfig
from envfarm.release import checks
from envfarm.release.checks import Sides
from envfarm.release.line import Verdict
from envfarm.runs.releases import Check

_MOST_SAMPLES = 100_000
_FAILURES_IN_A_ROW = 10
# So that one user's long prompts cannot make up a side's tail.
_LEAST_USERS = 20

ERRORS, RATINGS = "error rate", "ratings"
FIRST_TOKEN, NEXT_TOKEN = "time to first token", "time per later token"


@dataclass(frozen=True)
class Timing:
    first_token: float
    next_token: float | None


@dataclass
class _Side:
    samples: dict[str, deque[float]] = field(
        default_factory=lambda: {
            name: deque(maxlen=_MOST_SAMPLES) for name in (ERRORS, FIRST_TOKEN, NEXT_TOKEN)
        }
    )
    asked: Counter[int] = field(default_factory=Counter)
    raters: dict[int, tuple[float, int]] = field(default_factory=dict)
    """Each one's mean rating, and how many it is of."""

    def count(self, measure: str) -> int:
        return len(self.raters if measure == RATINGS else self.samples[measure])

    def values(self, measure: str) -> list[float]:
        if measure == RATINGS:
            return [mean for mean, _ in self.raters.values()]
        return [*self.samples[measure]]


@dataclass
class _Measure:
    name: str
    judge: Callable[[str, Sides, float, float], Check]
    limit: float
    due: int
    looks: int = 0
    check: Check | None = None

    def look(self, ours: _Side, theirs: _Side) -> bool:
        """Whether it was time to."""
        if not 0 < self.due <= (count := min(ours.count(self.name), theirs.count(self.name))):
            return False
        self.looks, self.due = self.looks + 1, 2 * count
        sides = ours.values(self.name), theirs.values(self.name)
        risk = checks.RISK / (self.looks * (self.looks + 1))
        self.check = self.judge(self.name, sides, self.limit, risk)
        return True


class Trial:
    def __init__(self, config: ReleaseConfig, is_split: bool) -> None:
        """With `is_split` the sides have different users. Without, ratings can only fail it."""
        self._ours, self._theirs = _Side(), _Side()
        self._is_split = is_split
        self._needs_ratings = is_split and config.raters > 0
        self._first_look = config.requests
        self._failures, self._last_failure = 0, ""
        latency = partial(checks.tail_latency, tail=config.tail)
        self._measures = [
            _Measure(RATINGS, checks.ratings, config.margin, config.raters),
            _Measure(ERRORS, checks.error_rate, config.error_margin, config.requests),
            _Measure(FIRST_TOKEN, latency, config.slowdown, config.requests),
            _Measure(NEXT_TOKEN, latency, config.slowdown, config.requests),
        ]

    def answered(self, by_candidate: bool, user: int, timing: Timing) -> None:
        if by_candidate:
            self._failures = 0
        if samples := self._admit(by_candidate, user):
            samples[ERRORS].append(0)
            samples[FIRST_TOKEN].append(timing.first_token)
            if timing.next_token is not None:
                samples[NEXT_TOKEN].append(timing.next_token)

    def failed(self, by_candidate: bool, user: int, cause: str) -> None:
        if by_candidate:
            self._failures, self._last_failure = self._failures + 1, cause
        else:  # An outage that both suffer is left to the error rates.
            self._failures = 0
        if samples := self._admit(by_candidate, user):
            samples[ERRORS].append(1)

    def rated(self, by_candidate: bool, user: int, reward: float) -> None:
        """A user is one observation, however many answers they rate."""
        raters = (self._ours if by_candidate else self._theirs).raters
        if user in raters or len(raters) < _MOST_SAMPLES:
            mean, count = raters.get(user, (0.0, 0))
            raters[user] = mean + (reward - mean) / (count + 1), count + 1

    def look(self) -> Verdict | None:
        """None if there is nothing new to say. It may be asked at any time."""
        if self._failures >= _FAILURES_IN_A_ROW:
            reason = f"it failed {self._failures} requests in a row: {self._last_failure}"
            return Verdict("fail", reason, self.evidence)
        if not sum(measure.look(self._ours, self._theirs) for measure in self._measures):
            return None
        if failed := [check.measure for check in self.evidence if check.verdict == "fail"]:
            return Verdict("fail", f"it failed on {' and '.join(failed)}", self.evidence)
        if wanted := self.wanted():
            return Verdict("open", f"still open: {wanted}", self.evidence)
        gate = "its share of the traffic" if self._is_split else "the test route"
        return Verdict("pass", f"it passed on {gate}", self.evidence)

    @property
    def evidence(self) -> list[Check]:
        return [measure.check for measure in self._measures if measure.check]

    def wanted(self) -> str:
        """The measures that have yet to pass, with how far each is from its next look."""
        sides = self._ours, self._theirs
        wanted = ", ".join(
            f"{each.name} ({min(side.count(each.name) for side in sides)} of {each.due})"
            for each in self._measures
            if self._is_needed(each.name) and not (each.check and each.check.verdict == "pass")
        )
        if self._needs_ratings and not any(side.raters for side in sides):
            wanted += "; no rating has come: if clients send none, set release.raters = 0"
        users = min(len(side.asked) for side in sides)
        if wanted and self._is_split and users < _LEAST_USERS:
            wanted += f"; each side needs {_LEAST_USERS} users, and one has had {users}"
        return wanted

    def _is_needed(self, measure: str) -> bool:
        if measure == NEXT_TOKEN:  # Some uses have hardly any answer of two tokens.
            sides = self._ours, self._theirs
            return all(10 * side.count(measure) >= side.count(FIRST_TOKEN) for side in sides)
        return measure != RATINGS or self._needs_ratings

    def _admit(self, by_candidate: bool, user: int) -> dict[str, deque[float]] | None:
        side = self._ours if by_candidate else self._theirs
        if self._is_split:
            if side.asked[user] * _LEAST_USERS >= max(self._first_look, side.count(ERRORS)):
                return None
            if len(side.asked) >= _MOST_SAMPLES:
                side.asked.clear()
            side.asked[user] += 1
        return side.samples
