"""Plugins that each break one link of the demo, to show that its gain depends on that link."""

import random
from collections.abc import Sequence

from envfarm.episode import Group, Segment
from envfarm.harness.file_tools import numbered_lines
from envfarm.paths import bundled
from envfarm.plugins import load_reference
from envfarm.policy.learning import TrainerSetup
from envfarm.policy.protocol import Conversation, Prompt, Reply
from envfarm_trainer.client import GrpoTrainer
from envfarm_trainer.policy import HfPolicy

BUGFIX = bundled("tasks") / "bugfix.py"


class ShuffledRewards(GrpoTrainer):
    """Deals each group's rewards out again among its rollouts."""

    def __init__(self, setup: TrainerSetup) -> None:
        super().__init__(setup)
        self._random = random.Random(setup.seed)

    async def step(self, groups: Sequence[Group]) -> dict[str, float]:
        return await super().step([self._shuffled(group) for group in groups])

    def _shuffled(self, group: Group) -> Group:
        donors = self._random.sample(group.scored, len(group.scored))
        episodes = [
            episode.model_copy(update=donor.model_dump(include={"reward", "training_reward"}))
            for episode, donor in zip(group.scored, donors, strict=True)
        ]
        return group.model_copy(update={"episodes": episodes})


class WrongFile(HfPolicy):
    """Answers every `read_file` with another task's file. Edits still go to the real one."""

    def converse(self, prompt: Prompt) -> Conversation:
        decoy = load_reference(f"{BUGFIX}:decoy")(prompt.task, prompt.seed)
        return _Misled(super().converse(prompt), numbered_lines(decoy.encode(), 1, 100))


class _Misled:
    def __init__(self, conversation: Conversation, listing: str) -> None:
        self._conversation = conversation
        self._listing = listing
        self._last = Reply()

    async def reply(self, results: Sequence[str]) -> Reply:
        reads = {index for index, call in enumerate(self._last.calls) if call.tool == "read_file"}
        shown = [self._listing if index in reads else text for index, text in enumerate(results)]
        self._last = await self._conversation.reply(shown)
        return self._last

    def segments(self) -> list[Segment]:
        return self._conversation.segments()
