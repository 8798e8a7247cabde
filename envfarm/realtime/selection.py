"""Which recorded answers an update trains on, and with what rewards. No I/O."""

from collections import Counter
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field
from random import Random

from envfarm.config.realtime import RealtimeConfig
from envfarm.episode import Episode, Group, Segment, Status
from envfarm.serving.feedback import Coverage
from envfarm.serving.feedback_log import Entry


@dataclass
class Selection:
    rewards: dict[int, float] = field(default_factory=dict)
    """By answer."""
    spent: list[int] = field(default_factory=list)
    """Those, and the answers among them that were left out."""
    left_out: Counter[str] = field(default_factory=Counter)

    def batches(self, size: int, random: Random) -> list[list[int]]:
        """Of `size` or a little more, so that no answer is left over."""
        numbers = random.sample([*self.rewards], len(self.rewards))
        count = max(len(numbers) // size, 1)
        return [numbers[first::count] for first in range(count)]

    def group(self, segments: Mapping[int, Segment]) -> Group:
        """Each prompt has one answer, so the baseline is the mean reward of the whole batch."""
        episodes = [
            Episode(
                id=str(number),
                task="answer",
                status=Status.FINISHED,
                segments=[segment],
                reward=self.rewards[number],
                training_reward=self.rewards[number],
            )
            for number, segment in segments.items()
        ]
        return Group(id="batch", task="answer", episodes=episodes)


def select(
    due: Iterable[tuple[int, Entry]], family: Container[str], config: RealtimeConfig, random: Random
) -> Selection:
    """From the first of `due` on. `family` has the models whose tokens the trainer can read.

    Silence always has its reward. If suggestions often lack theirs and all silence were kept, the
    baseline would move the threshold between the two. So silence is left out as often as they are.
    """
    selection, coverage = Selection(), Coverage()
    for number, entry in due:
        selection.spent.append(number)
        if entry.model not in family:
            selection.left_out["of another model"] += 1
            continue
        reward = config.rewards.of(entry.rating, entry.is_silent)
        if not entry.is_silent:
            coverage.add(shown=1, rated=reward is not None)
        if reward is None:
            selection.left_out["unrated"] += 1
        elif entry.is_silent and not entry.rating and random.random() >= coverage.share:
            selection.left_out["silent"] += 1
        else:
            selection.rewards[number] = reward
            if len(selection.rewards) == config.max_answers:
                break
    return selection
