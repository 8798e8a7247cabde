"""A trainer, the policy that follows it, and the store between them."""

import logging

from envfarm.episode import Group
from envfarm.errors import InputError, WeightsRefused
from envfarm.policy.learning import EnginePolicy, EngineTrainer, PooledPolicy, Trainer, TrainerSetup
from envfarm.policy.protocol import TrainablePolicy

_log = logging.getLogger(__name__)


class Learner:
    def __init__(self, trainer: Trainer, policy: TrainablePolicy, setup: TrainerSetup) -> None:
        """Before either is open."""
        self.trainer = trainer
        self.first_version = setup.version
        self._policy = policy
        self._setup = setup
        self._engines = policy if isinstance(policy, EnginePolicy) else None
        if self._engines:
            if not isinstance(trainer, EngineTrainer):
                raise InputError("train.trainer: it cannot update or check inference engines")
            self._engines.follow(trainer)
        if isinstance(policy, PooledPolicy):
            policy.draw_on(trainer)

    async def start(self) -> None:
        """Once both are open, and before any rollout."""
        await self.trainer.publish(self._policy.feed())
        await self.swap(self.first_version)

    async def swap(self, version: int) -> dict[str, float]:
        """Returns the policy's metrics, once it has that version or its pools are fetching it."""
        try:
            await self._policy.load_weights(self._setup.store, version)
        except WeightsRefused as refusal:
            _log.warning("%s; sending it again, in full", refusal)
            await self.trainer.publish(self._policy.feed())
            await self._policy.load_weights(self._setup.store, version)
        return self._engines.metrics() if self._engines else {}

    async def with_kl_penalty(self, group: Group) -> Group:
        return await with_kl_penalty(self.trainer, self._setup.config.kl_penalty, group)


async def with_kl_penalty(trainer: Trainer, penalty: float, group: Group) -> Group:
    if not penalty:
        return group
    divergences = await trainer.reference_kl([each.segments for each in group.scored])
    rewards = {
        episode.id: (episode.training_reward or 0) - penalty * divergence
        for episode, divergence in zip(group.scored, divergences, strict=True)
    }
    episodes = [
        episode.model_copy(update={"training_reward": rewards.get(episode.id)})
        for episode in group.episodes
    ]
    return group.model_copy(update={"episodes": episodes})
