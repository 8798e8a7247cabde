"""Plugins that each break one link between a summary and the reward."""

from collections.abc import Sequence
from dataclasses import replace

from envfarm.episode import Episode, Group, Segment
from envfarm.policy.protocol import Conversation, ModelConversation, Prompt, Reply
from envfarm_trainer.client import GrpoTrainer
from envfarm_trainer.policy import HfPolicy


class UntrainedSummaries(GrpoTrainer):
    """Trains on every sampled token but those of summaries."""

    async def step(self, groups: Sequence[Group]) -> dict[str, float]:
        return await super().step(
            [g.model_copy(update={"episodes": [*map(_masked, g.episodes)]}) for g in groups]
        )


def _masked(episode: Episode) -> Episode:
    segments = list(episode.segments)
    for number, summary in enumerate(turn for turn in episode.turns if turn.is_summary):
        count, segment = summary.sampled_tokens, segments[number]
        mask = segment.loss_mask[:-count] + [False] * count
        segments[number] = segment.model_copy(update={"loss_mask": mask})
    return episode.model_copy(update={"segments": segments})


class LostSummaries(HfPolicy):
    """Goes on from the summary of the rollout that summarised before it."""

    last_summary = ""

    def converse(self, prompt: Prompt) -> Conversation:
        conversation = super().converse(prompt)
        assert isinstance(conversation, ModelConversation)
        return _Swapping(conversation, self)


class _Swapping:
    def __init__(self, conversation: ModelConversation, policy: LostSummaries) -> None:
        self._conversation = conversation
        self._policy = policy
        self.restart, self.close = conversation.restart, conversation.close

    async def reply(self, results: Sequence[str]) -> Reply:
        return await self._conversation.reply(results)

    async def summarise(self) -> Reply:
        own = await self._conversation.summarise()
        other, self._policy.last_summary = self._policy.last_summary, own.text
        return replace(own, text=other)

    def segments(self) -> list[Segment]:
        return self._conversation.segments()
