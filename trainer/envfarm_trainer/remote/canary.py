"""Checks that an engine's log-probs are the trainer's, and says why they are not.

The engine samples as it does for a rollout, and the trainer scores those tokens as it does for the
loss. The temperature is 1, so that a gap means the same in every run, and has a check of its own.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import TYPE_CHECKING, Protocol

from envfarm.config import Sampling
from envfarm.episode import Routes, Segment
from envfarm_trainer.remote.dialect import Ask, Dialect, Sample, patiently
from envfarm_trainer.remote.faults import Fault, Garbled, Mismatch

if TYPE_CHECKING:
    from envfarm_trainer.remote.model import Model

_LIKELIEST = 4
_COLD, _HOT = 0.5, 2.0
_GARBAGE_NATS = 2.0
_NEAR_MISS = 3.0


class Scorer(Protocol):
    """A trainer, or what stands in for one."""

    async def logprobs(self, segments: Sequence[Segment], version: int) -> list[float] | None: ...


@dataclass(frozen=True)
class Reading:
    gap: float
    """The mean distance between the engine's log-probs and the trainer's, in nats."""
    fingerprint: list[float]
    """What the engine predicts after each prompt. It changes when the weights do."""


class Canary:
    def __init__(self, model: "Model", sampling: Sampling, trainer: Scorer | None) -> None:
        self._model = model
        self._temperature = sampling.temperature
        self._config = sampling.engine
        self._trainer = trainer

    async def check_temperature(self, dialect: Dialect, salt: str, context: int) -> None:
        """The distance between two tokens' log-probs must shrink as the temperature grows."""
        ask = replace(self._asks(0, context)[0], max_tokens=1)
        if self._temperature == 1:
            # Both conventions agree here, so it is enough that the engine samples.
            await patiently(dialect.sample, replace(ask, alternatives=0), salt)
            return
        spreads = []
        for temperature in (_COLD, _HOT):
            sample = await patiently(dialect.sample, replace(ask, temperature=temperature), salt)
            best = _likeliest(dialect, sample)
            spreads.append(best[0] - best[-1])
        if spreads[0] < spreads[1] * _HOT / _COLD / 2:
            cause = "its log-probs are from before the temperature, so not those that it samples by"
            raise Mismatch(dialect.link.say(f"failed the canary: {cause}; {dialect.FOR_LOGPROBS}"))

    async def read(self, dialect: Dialect, salt: str, context: int, version: int) -> Reading | None:
        """None if the trainer no longer has that version."""
        assert self._trainer
        asks = self._asks(version, context)
        requests = [asyncio.create_task(patiently(dialect.sample, ask, salt)) for ask in asks]
        try:
            samples = await asyncio.gather(*requests)
        finally:
            for request in requests:
                request.cancel()
        if any(sample.aborted for sample in samples):
            raise Fault(dialect.link.say("aborted the canary; does another run use it?"))
        segments = [_segment(*pair, version) for pair in zip(asks, samples, strict=True)]
        if (expected := await self._trainer.logprobs(segments, version)) is None:
            return None
        found = [logprob for sample in samples for logprob in sample.logprobs]
        return Reading(
            gap=fmean(abs(a - b) for a, b in zip(found, expected, strict=True)),
            fingerprint=[each for sample in samples for each in _likeliest(dialect, sample)],
        )

    def judge_launch(self, dialect: Dialect, reading: Reading) -> None:
        cause = "it was launched with other weights, or another model, than the trainer's"
        self._judge(dialect, reading, "as launched", f"{cause}; see sampling.engine.model")

    def judge_update(
        self, dialect: Dialect, reading: Reading, before: Reading | None, version: int
    ) -> None:
        if version and before and self._is_unchanged(reading, before):
            cause = "the update was not applied, as the engine predicts what it did before"
        # Version 0 is what it was right with a moment ago.
        elif reading.gap > _GARBAGE_NATS or (before and not version):
            cause = "it writes garbage after a reload, which it may not support for this model"
        else:
            cause = "it loaded only some of the weights, or computes another model with them"
        self._judge(dialect, reading, f"after loading version {version}", cause)

    def _is_unchanged(self, reading: Reading, before: Reading) -> bool:
        shifts = (abs(a - b) for a, b in zip(reading.fingerprint, before.fingerprint, strict=True))
        return fmean(shifts) < self._config.canary_tolerance / _NEAR_MISS

    def _judge(self, dialect: Dialect, reading: Reading, when: str, cause: str) -> None:
        tolerance = self._config.canary_tolerance
        if reading.gap <= tolerance:
            return
        if reading.gap < _NEAR_MISS * tolerance:
            cause += ". If the engine is quantized, raise sampling.engine.canary_tolerance"
        found = f"its log-probs are {reading.gap:.3g} nats from the trainer's (limit {tolerance:g})"
        raise Mismatch(
            dialect.link.say(f"failed the canary {when}: {found}. Likely cause: {cause}")
        )

    def _asks(self, version: int, context: int) -> list[Ask]:
        prompts = self._model.canary_prompts
        return [
            Ask(
                prompt=prompt[-(context // 2) :],
                max_tokens=min(self._config.canary_tokens // len(prompts), context // 2),
                temperature=1.0,
                seed=version * len(prompts) + number,
                vocabulary=self._model.vocabulary,
                routing=self._model.routing,
                # vLLM counts the sampled token among them.
                alternatives=_LIKELIEST + 1,
            )
            for number, prompt in enumerate(prompts)
        ]


def _likeliest(dialect: Dialect, sample: Sample) -> list[float]:
    if len(sample.likeliest) < _LIKELIEST:
        raise Garbled(dialect.link.say("sent no log-probs of the likeliest tokens"))
    return sorted(sample.likeliest, reverse=True)[:_LIKELIEST]


def _segment(ask: Ask, sample: Sample, version: int) -> Segment:
    heard, said, routing = len(ask.prompt), len(sample.token_ids), ask.routing
    return Segment(
        token_ids=ask.prompt + sample.token_ids,
        loss_mask=[False] * heard + [True] * said,
        logprobs=[0.0] * heard + sample.logprobs,
        versions=[-1] * heard + [version] * said,
        routes=Routes(layers=len(routing.routed_layers), top_k=routing.top_k, data=sample.routes)
        if routing
        else None,
    )
