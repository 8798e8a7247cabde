"""The GRPO learner, as it runs in the trainer's process."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
from transformers import AutoConfig

from envfarm.episode import Segment
from envfarm.policy.learning import TrainerSetup
from envfarm_trainer import models, weights
from envfarm_trainer.advantages import Rollout
from envfarm_trainer.objective import Objective


class Learner:
    def __init__(self, setup: TrainerSetup) -> None:
        config = setup.config
        device = models.prepare(config.device, config.threads)
        torch.manual_seed(setup.seed)
        self._setup = setup
        self._tokenizer = models.load_tokenizer(setup.model)
        self._model = models.load_model(setup.model, device)
        self._objective = Objective(self._model, config)
        self._optimizer = torch.optim.Adam(
            self._model.parameters(), lr=config.learning_rate, betas=(0.9, 0.99), fused=True
        )
        self._version = 0
        self._publish: Callable[[int], None] = partial(weights.publish, self._model, setup.store)

    def step(self, rollouts: Sequence[Rollout]) -> dict[str, float]:
        metrics = self._objective.backward(rollouts)
        metrics["grad_norm"] = torch.nn.utils.clip_grad_norm_(
            self._model.parameters(), self._setup.config.max_grad_norm
        ).item()
        finite = all(map(math.isfinite, metrics.values()))
        # With no signal there are no gradients, and Adam leaves the weights and its state alone.
        if finite:
            self._optimizer.step()
        self._optimizer.zero_grad()
        self._version += 1
        self._publish(self._version)
        metrics["skipped"] = float(not finite)
        return {name: value if math.isfinite(value) else 0.0 for name, value in metrics.items()}

    def publish_checkpoints(self, dtype: str) -> None:
        setup = self._setup
        if dtype == "auto":
            # The loaded model's config says float32, whatever the checkpoint held.
            config = AutoConfig.from_pretrained(setup.model, trust_remote_code=False)
            precision = config.dtype or torch.float32
        else:
            precision = getattr(torch, dtype)
        self._publish = partial(weights.publish_checkpoint, self._model, precision, setup.store)
        self._publish(self._version)

    def logprobs(self, segments: Sequence[Segment], version: int) -> list[float] | None:
        return self._objective.logprobs(segments) if version == self._version else None

    def save(self, directory: Path) -> None:
        models.save(self._model, self._tokenizer, directory)
