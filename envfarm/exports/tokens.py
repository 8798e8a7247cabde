"""JSONL of the exact Segments, a row an episode, for another trainer."""

import base64
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from envfarm.episode import Segment
from envfarm.exports.source import Source, labels
from envfarm.policy.advantage import advantages
from envfarm.runs.rows import EpisodeRow, Phase

FORMAT = 1


def rollouts(source: Source) -> Iterator[dict[str, Any]]:
    # A resume can complete a group far from its first rows. Only such groups are held in memory.
    scattered: dict[str, list[EpisodeRow]] = defaultdict(list)
    for block in _blocks(source):
        if not _is_whole(source, block):
            scattered[block[0].group] += block
    for block in _blocks(source):
        found = _advantages(source, scattered.get(block[0].group, block))
        for row in filter(source.is_trainable, filter(source.takes, block)):
            if segments := _segments(source, row):
                source.count_for_training(row)
                yield {
                    "format": FORMAT,
                    **labels(row),
                    "advantage": found.get(row.id),
                    "segments": [*map(_dumped, segments)],
                }


def _blocks(source: Source) -> Iterator[list[EpisodeRow]]:
    return (list(block) for _, block in groupby(source.every_row(), lambda row: row.group))


def _is_whole(source: Source, group: Sequence[EpisodeRow]) -> bool:
    heldout = source.config.heldout if group[0].phase is Phase.HELDOUT else None
    return len(group) >= (heldout or source.config).group_size


def _advantages(source: Source, group: Sequence[EpisodeRow]) -> dict[str, float]:
    """Against the whole group, whatever the filters take. One that is unfinished has none."""
    rewards = {
        row.id: row.reward if row.training_reward is None else row.training_reward
        for row in group
        if row.reward is not None
    }
    scaled = bool(source.config.train and source.config.train.scale_by_deviation)
    found = zip(rewards, advantages([*rewards.values()], scaled), strict=True)
    return dict(found) if _is_whole(source, group) else {}


def _segments(source: Source, row: EpisodeRow) -> list[Segment]:
    """If there are none, the episode is counted as left out."""
    if not (stored := source.transcript(row, with_tokens=True)):
        source.report.left_out["no_transcript"] += 1
    elif not (segments := stored.episode.segments):
        source.report.left_out["no_tokens"] += 1
    elif not all(math.isfinite(sum(segment.logprobs)) for segment in segments):
        source.report.left_out["not_finite"] += 1
    else:
        return segments
    return []


def _dumped(segment: Segment) -> dict[str, Any]:
    fields = segment.model_dump()
    if routes := fields["routes"]:
        routes["data"] = base64.b64encode(routes["data"]).decode()
    return fields
