"""A released model's answers to an agent that rewrites its history."""

from itertools import compress

import pytest
import torch

from envfarm.config import Sampling
from envfarm_trainer import models
from envfarm_trainer.policy import HfPolicy
from recording.agents import Watched
from recording.chats import answered, ask, record, sizes, system, user

pytestmark = pytest.mark.slow

SMOL, TEMPERATURE = "HuggingFaceTB/SmolLM2-135M-Instruct", 0.7


async def converse(recording):
    async def turn(messages, then, **decoding):
        return messages + answered(await ask(recording, messages, (), **decoding), then)

    chat = await turn([system("Be brief."), user("Name a colour.")], "Say 你好.<|im_end|>")
    chat = await turn(chat, "Count to ten.", temperature=0)
    chat = await turn(chat, "Go on.", max_tokens=3)
    # It drops the start, so that the chat opens with an answer.
    chat = await turn(chat[2:], "Describe the sea.")
    chat = await turn(chat, "And the sky?", stop=["e"])
    await turn(chat, "Thanks.")


async def test_smollm2s_logprobs_are_those_of_a_fresh_pass():
    policy = HfPolicy(SMOL, Sampling(turn_tokens=16, threads=1, temperature=TEMPERATURE))
    await policy.open()
    try:
        recording, watched = record(policy), Watched(policy._opened())
        await converse(recording)
    finally:
        await policy.close()
    watched.check(recording)
    assert sizes(recording) == [3, 2, 1]
    model = models.load_model(policy.model, torch.device("cpu"), "float32")
    for segment in recording.segments():
        ids = torch.tensor([segment.token_ids])
        with torch.no_grad():
            fresh = (model(ids).logits[0, :-1] / TEMPERATURE).log_softmax(-1).gather(1, ids.T[1:])
        gaps = (fresh[:, 0] - torch.tensor(segment.logprobs[1:])).abs().tolist()
        print(gap := max(compress(gaps, segment.loss_mask[1:])))
        assert gap < 1e-3
