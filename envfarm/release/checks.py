"""Intervals on how a candidate differs from the current model, and what they decide. No I/O.

A check passes if its whole interval is within the limit, and fails if all of it is beyond.
"""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, pvariance
from typing import Literal

from envfarm.runs.comparison import paired_interval
from envfarm.runs.releases import Check
from envfarm.runs.summary import Estimate, wilson

RISK = 0.05

Sample = Sequence[float]
Sides = tuple[Sample, Sample]
"""The candidate's, then the current model's."""


def paired(measure: str, sides: Sides, limit: float, higher_is_better: bool) -> Check:
    """The sides line up, with a value from 0 to 1 for each task."""
    interval = paired_interval([ours - theirs for ours, theirs in zip(*sides, strict=True)])
    figures = fmean(sides[0]), fmean(sides[1])
    return _check(measure, sides, figures, interval, limit, RISK, higher_is_better)


def ratings(measure: str, sides: Sides, margin: float, risk: float) -> Check:
    ours, theirs = (_mean(side, _z(risk)) for side in sides)
    figures = ours.value, theirs.value
    return _check(measure, sides, figures, _difference(ours, theirs), -margin, risk, True)


def error_rate(measure: str, sides: Sides, margin: float, risk: float) -> Check:
    ours, theirs = (wilson(side, _z(risk)) for side in sides)
    figures = ours.value, theirs.value
    return _check(measure, sides, figures, _difference(ours, theirs), margin, risk, False)


def tail_latency(measure: str, sides: Sides, slowdown: float, risk: float, tail: float) -> Check:
    logs = ([math.log(max(seconds, 1e-9)) for seconds in side] for side in sides)
    ours, theirs = (_quantile(side, tail, _z(risk)) for side in logs)
    gap = _difference(ours, theirs)
    ratio = Estimate(*map(math.exp, (gap.value, gap.low, gap.high)))
    figures = math.exp(ours.value), math.exp(theirs.value)
    return _check(measure, sides, figures, ratio, slowdown, risk, False)


def _z(risk: float) -> float:
    return NormalDist().inv_cdf(1 - risk / 2)


def _mean(values: Sample, z: float) -> Estimate:
    """Agresti and Coull's, for any values from 0 to 1: as if z²/2 more were 0, and as many 1."""
    mean, added = fmean(values), z**2 / 2
    count = len(values) + 2 * added
    centre = (len(values) * mean + added) / count
    squares = len(values) * (pvariance(values, mean) + mean**2) + added
    margin = z * math.sqrt((squares / count - centre**2) / count)
    return Estimate(mean, max(0.0, centre - margin), min(1.0, centre + margin))


def _quantile(values: Sample, share: float, z: float) -> Estimate:
    """Between two order statistics, whatever the distribution. Too few leave a side open."""
    ranked = [-math.inf, *sorted(values), math.inf]
    rank = len(values) * share
    spread = z * math.sqrt(rank * (1 - share))
    low, high = math.floor(rank - spread), math.ceil(rank + spread) + 1
    return Estimate(
        ranked[math.ceil(rank)], ranked[max(low, 0)], ranked[min(high, len(values) + 1)]
    )


def _difference(ours: Estimate, theirs: Estimate) -> Estimate:
    """Newcombe's way to join the lopsided intervals of two independent estimates."""
    gap = ours.value - theirs.value
    below = math.hypot(ours.value - ours.low, theirs.high - theirs.value)
    above = math.hypot(ours.high - ours.value, theirs.value - theirs.low)
    return Estimate(gap, gap - below, gap + above)


def _check(
    measure: str,
    sides: Sides,
    figures: tuple[float, float],
    interval: Estimate,
    limit: float,
    risk: float,
    higher_is_better: bool,
) -> Check:
    is_above, is_below = interval.low > limit, interval.high < limit
    verdict: Literal["pass", "fail", "open"] = "open"
    if is_above or is_below:
        verdict = "pass" if is_above == higher_is_better else "fail"
    return Check(
        measure=measure,
        verdict=verdict,
        candidate=figures[0],
        current=figures[1],
        low=interval.low,
        high=interval.high if math.isfinite(interval.high) else None,
        limit=limit,
        confidence=1 - risk,
        samples=len(sides[0]),
        current_samples=len(sides[1]),
    )
