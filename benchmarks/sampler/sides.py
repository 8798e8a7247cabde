"""Ways to sample a workload. Each loads its model, and then fills in the turns under the clock."""

import asyncio
from collections.abc import Callable
from contextlib import AbstractContextManager
from random import Random
from typing import Any, cast

import torch
import transformers
from torch import Tensor

from benchmarks.sampler.workload import Rollout, context
from envfarm.config import Sampling
from envfarm_trainer import models
from envfarm_trainer.batches import pad
from envfarm_trainer.completion import Completion
from envfarm_trainer.engine import Engine
from envfarm_trainer.sampler import Sampler
from envfarm_trainer.thread import LAYER_SECONDS, WorkerThread

Clock = Callable[[], AbstractContextManager[None]]


def sampler(name: str, sampling: Sampling, rollouts: list[Rollout], clock: Clock) -> None:
    async def play(source: Sampler, seed: int, rollout: Rollout) -> None:
        random, routed = Random(seed), 0
        for number, turn in enumerate(rollout):
            while left := turn.length - len(turn.said):  # A stop token does not shorten the work.
                so_far = context(rollout, number) + turn.said
                completion = Completion(so_far, left, random, routed, rollout=seed)
                await source.complete(completion)
                turn.said += completion.token_ids
                turn.logprobs += completion.logprobs
                routed = len(so_far) + len(completion.token_ids) - 1
        source.release(seed)

    async def play_all() -> None:
        thread = WorkerThread("sampler")
        source = Sampler(await thread.run(Engine, name, sampling), thread, sampling)
        with clock():
            await asyncio.gather(*(play(source, *each) for each in enumerate(rollouts)))
        await source.close()
        await thread.close(LAYER_SECONDS)

    asyncio.run(play_all())


def generate(name: str, sampling: Sampling, rollouts: list[Rollout], clock: Clock) -> None:
    """One batch a turn. It is steered to the sampler's tokens, so that log-probs compare."""
    model = _load(name, sampling)
    with clock():
        for number in range(max(map(len, rollouts))):
            waiting = [rollout for rollout in rollouts if number < len(rollout)]
            for start in range(0, len(waiting), sampling.batch_size):
                _generate_turn(model, waiting[start : start + sampling.batch_size], number)


def _generate_turn(model: Any, rollouts: list[Rollout], number: int) -> None:
    rows = [torch.tensor(context(rollout, number), device=model.device) for rollout in rollouts]
    turns = [rollout[number] for rollout in rollouts]
    wanted = pad([torch.tensor(turn.said) for turn in turns]).to(model.device)
    lengths = wanted.new_tensor([turn.length for turn in turns])
    logprobs: list[Tensor] = []

    def steer(_: Tensor, scores: Tensor) -> Tensor:
        tokens = wanted[:, len(logprobs), None]
        logprobs.append(scores.log_softmax(-1).gather(1, tokens))
        return torch.full_like(scores, -torch.inf).scatter_(1, tokens, 0)

    model.generate(
        input_ids=pad(rows, side="left"),
        attention_mask=pad([torch.ones_like(row) for row in rows], side="left"),
        max_new_tokens=wanted.shape[1],
        logits_processor=[steer],
        stopping_criteria=[lambda *_, **__: lengths <= len(logprobs)],
    )
    for turn, row in zip(turns, torch.cat(logprobs, dim=1).tolist(), strict=True):
        turn.logprobs = row[: turn.length]


def manager(name: str, sampling: Sampling, rollouts: list[Rollout], clock: Clock) -> None:
    """transformers' continuous batching, with prefix sharing. It draws tokens of its own."""
    model = _load(name, sampling)
    model.generation_config.eos_token_id = -1  # Its way of saying none.
    config = cast(Any, transformers).ContinuousBatchingConfig(
        page_size=16,
        num_blocks=sum(len(context(each, len(each) - 1)) + each[-1].length for each in rollouts)
        // 8,
        max_batch_tokens=512,
        max_requests_per_batch=sampling.batch_size,
        return_logprobs=True,
    )
    with (
        model.continuous_batching_context_manager(continuous_batching_config=config) as running,
        clock(),
    ):

        def ask(rollout: Rollout, number: int) -> dict[str, tuple[Rollout, int]]:
            tokens = rollout[number].length
            request = running.add_request(context(rollout, number), max_new_tokens=tokens)
            return {request: (rollout, number)}

        asked = {key: turn for rollout in rollouts for key, turn in ask(rollout, 0).items()}
        while asked:
            result = running.get_result(timeout=600)
            rollout, number = asked.pop(result.request_id)
            assert len(result.generated_tokens) == rollout[number].length, result.error
            rollout[number].said = result.generated_tokens
            if number + 1 < len(rollout):
                asked |= ask(rollout, number + 1)


def _load(name: str, sampling: Sampling) -> Any:
    device = models.prepare(sampling.device, sampling.threads)
    model = models.load_model(name, device, sampling.dtype)
    model.generation_config = cast(Any, transformers).GenerationConfig(
        do_sample=True, top_k=0, pad_token_id=0
    )
    with torch.inference_mode():  # The sampler's self-check has warmed its model likewise.
        model(input_ids=torch.arange(23, device=device)[None])
    return model
