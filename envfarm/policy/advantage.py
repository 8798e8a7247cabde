"""A rollout's advantage within its group: what the trainer uses, and what an export passes on."""

import math
from collections.abc import Sequence
from statistics import fmean

# Adam scales any gradient up to a full step, so rounding error must not pass for a signal.
_NOISE = 1e-9


def advantages(rewards: Sequence[float], scaled: bool) -> list[float]:
    """From the training rewards of a group's scored episodes."""
    if not rewards or max(rewards) - min(rewards) <= _NOISE:
        return [0.0] * len(rewards)
    baseline = fmean(rewards)
    centred = [reward - baseline for reward in rewards]
    deviation = math.hypot(*centred) / math.sqrt(len(rewards) - 1) if scaled else 1.0
    return [advantage / deviation for advantage in centred]
