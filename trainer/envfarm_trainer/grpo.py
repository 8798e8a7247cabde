"""The GRPO learner, as it runs in each of the trainer's processes."""

import math
from collections.abc import Sequence
from pathlib import Path

from envfarm.episode import Segment
from envfarm.errors import TrainerError
from envfarm.policy.learning import Feed, TrainerSetup
from envfarm_trainer.advantages import Rollout
from envfarm_trainer.distillation import Distillation
from envfarm_trainer.objective import Objective
from envfarm_trainer.publisher import Publisher
from envfarm_trainer.routers import Routers
from envfarm_trainer.trainee import Trainee


class Learner:
    def __init__(self, setup: TrainerSetup) -> None:
        self._setup = setup
        self._trainee = trainee = Trainee(setup)
        routers = Routers(trainee.model, setup.config)
        if setup.config.router_replay:
            routers.check_replay()
        self._objective = Objective(trainee, routers, setup.config)
        self._distillation = Distillation(trainee, routers, setup)
        self._publisher: Publisher | None = None
        self._version = setup.version

    def publish(self, feed: Feed) -> None:
        self._publisher = Publisher(self._trainee, self._setup, feed)
        self._publisher.publish(self._version)

    def step(self, rollouts: Sequence[Rollout]) -> dict[str, float]:
        try:
            metrics = self._objective.backward(rollouts)
            is_near = self._check_mismatch(metrics["mismatch_kl"])
            metrics |= self._distillation.backward(rollouts)
            metrics["grad_norm"] = self._trainee.clip(self._setup.config.max_grad_norm)
            if is_taken := is_near and all(map(math.isfinite, metrics.values())):
                self._trainee.update()
        finally:
            self._trainee.forget_gradient()
        self._version += 1
        if self._publisher:
            metrics |= self._publisher.publish(self._version)
        metrics["skipped"] = float(not is_taken)
        return {name: value if math.isfinite(value) else 0.0 for name, value in metrics.items()}

    def logprobs(self, segments: Sequence[Segment], version: int) -> list[float] | None:
        return self._objective.logprobs(segments) if version == self._version else None

    def reference_kl(self, rollouts: Sequence[Sequence[Segment]]) -> list[float]:
        return self._objective.reference_kl(rollouts)

    def save(self, directory: Path) -> None:
        self._trainee.save(directory)

    def _check_mismatch(self, kl: float) -> bool:
        limit = self._setup.config.max_mismatch_kl
        if math.isfinite(kl) and kl > limit and not self._setup.skips_mismatch:
            raise TrainerError(
                f"step {self._version + 1} was not taken: the mismatch KL between sampler and"
                f" trainer is {kl:.3g}, which is over train.max_mismatch_kl ({limit:g})"
            )
        return kl <= limit
