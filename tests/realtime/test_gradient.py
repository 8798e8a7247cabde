"""The tokens that are recorded, and the gradient that they give, on the real sampler and loss."""

from itertools import product

import pytest
import torch

from envfarm.config import Sampling, Train
from envfarm.episode import Segment
from envfarm.policy.learning import TrainerSetup
from envfarm.policy.responder import ChatRequest, Decoding, TextRequest
from envfarm.realtime.selection import Selection
from envfarm_trainer.advantages import rollouts
from envfarm_trainer.grpo import Learner
from envfarm_trainer.loss import token_loss
from envfarm_trainer.policy import HfPolicy
from envfarm_trainer.tape import Tape
from trainer.tiny import make_model, objective_for, save_model

pytestmark = pytest.mark.heavy

HI = [{"role": "user", "content": "hi " * 40}]
REWARDS = [0.75, -0.25, 0.0]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("tab"), "qwen3_moe")


@pytest.fixture(scope="module")
async def responder(tiny):
    policy = HfPolicy(tiny, Sampling(threads=1, temperature=1.3))
    await policy.open()
    yield await policy.responder()
    await policy.close()


def recorded(**more):
    return Decoding(max_tokens=12, **{"with_segment": True} | more)


async def test_the_trainer_finds_the_recorded_log_probs(responder):
    objective, letters = objective_for(make_model()), [*map(chr, range(32, 127))]
    # The second request finds its prompt, and so its routes, in the cache.
    guessed = recorded(prediction="def add(a, b):" * 3)
    for decoding in (recorded(), recorded(temperature=0.6), recorded(stop=letters), guessed):
        for response in (
            await responder.chat(ChatRequest(HI, decoding=decoding), lambda piece: None),
            await responder.complete(TextRequest("def add", decoding)),
        ):
            segment, count = response.segment, response.reply.sampled_tokens
            assert segment.loss_mask == [False] * response.prompt_tokens + [True] * count
            assert segment.routes and Segment.model_validate(segment.model_dump())
            expected = pytest.approx(segment.logprobs[-count:], abs=1e-3)
            assert objective.logprobs([segment]) == expected


async def test_tokens_that_were_drawn_otherwise_are_not_recorded(responder):
    ways = [{"temperature": 0}, {"top_p": 0.9}, {"top_p": 0}, {"seed": 1}, {"with_segment": False}]
    requests = [ChatRequest(HI, decoding=recorded(**way)) for way in ways]
    for request in (*requests, ChatRequest(HI, decoding=recorded(), schema={"type": "object"})):
        assert (await responder.chat(request)).segment is None


def test_what_was_sampled_past_a_stop_string_is_cut():
    tape = Tape([1, 2, 3, 4], [0, -1, -2, -3], [-1, 0, 0, 0], bytearray(b"aabbcc"))
    tape.cut(3)
    assert tape == Tape([1, 2, 3], [0, -1, -2], [-1, 0, 0], bytearray(b"aabb"))


def one_token(token, logprob):
    return Segment(
        token_ids=[9, token], loss_mask=[False, True], logprobs=[0, logprob], versions=[-1, 0]
    )


def moments(logits, served, config, shift=0.0, with_baseline=True, size=4):
    """The mean and variance of a step's gradient, over every batch that `served` can give."""
    mean = squares = 0
    for tokens in product(range(3), repeat=size):
        selection = Selection({n: REWARDS[token] + shift for n, token in enumerate(tokens)})
        group = selection.group({n: one_token(t, served[t]) for n, t in enumerate(tokens)})
        advantages = [each.advantage for each in rollouts([group], config)]
        weights = torch.tensor(advantages if with_baseline else [*selection.rewards.values()])
        sampled = torch.tensor([each.segments[0].logprobs[1] for each in group.episodes])
        distributions = logits.log_softmax(0).expand(size, 3)
        loss, _ = token_loss(distributions, torch.tensor(tokens), sampled, weights / size, config)
        [gradient] = torch.autograd.grad(-loss, logits)
        mean += sampled.sum().exp() * gradient
        squares += sampled.sum().exp() * gradient**2
    return mean, float((squares - mean**2).sum())


def test_answers_of_an_older_model_give_the_gradient_of_the_present_one():
    logits = torch.tensor([0.5, 0.3, 0.2]).log().requires_grad_()
    served = torch.tensor([0.3, 0.6, 0.1]).log().tolist()
    [exact] = torch.autograd.grad(logits.softmax(0) @ torch.tensor(REWARDS), logits)
    # An answer's own reward is a quarter of its baseline, which shortens the step but no more.
    corrected, _ = moments(logits, served, Train())
    assert torch.allclose(corrected, exact * 3 / 4, atol=1e-6)
    plain, _ = moments(logits, served, Train(min_importance_ratio=1, max_importance_ratio=1))
    assert not torch.allclose(plain, exact * 3 / 4, atol=0.02)


def test_the_baseline_keeps_the_direction_and_removes_the_noise_of_high_rewards():
    logits = torch.tensor([0.8, 0.1, 0.1]).log().requires_grad_()
    (mean, variance), (raw_mean, raw_variance) = (
        moments(logits, logits.tolist(), Train(), 1, with_baseline) for with_baseline in (1, 0)
    )
    assert torch.allclose(mean * 4 / 3, raw_mean, atol=1e-6)
    assert variance * (4 / 3) ** 2 < raw_variance / 2


def test_a_batch_that_is_too_far_off_policy_is_skipped(tiny, tmp_path):
    config = Train(threads=1, router_replay=False, learning_rate=0.1)
    learner = Learner(TrainerSetup(tiny, config, 0, str(tmp_path), skips_mismatch=True))
    segments = {token: one_token(token, -0.01) for token in (0, 1)}
    before = learner.logprobs([*segments.values()], 0)
    metrics = learner.step(rollouts([Selection({0: 1, 1: 0}).group(segments)]))
    assert metrics["skipped"] and learner.logprobs([*segments.values()], 1) == before
