"""The sampler, engines and the trainer under a hold."""

import asyncio
import threading
from contextlib import asynccontextmanager

import psutil
import pytest

from engines.rig import BOTH, Rig, versions
from envfarm.config import Sampling, Train
from envfarm.errors import PolicyError
from envfarm.policy.learning import TrainerSetup
from envfarm_trainer.client import GrpoTrainer
from envfarm_trainer.policy import HfPolicy
from scavenging.live import beside, stands_still
from support import until
from trainer.tiny import LAYERS, make_model, prompt

pytestmark = pytest.mark.heavy

TOKENS = 6


@asynccontextmanager
async def held_at(layer, hold, model):
    """The hold comes as the sampler is about to enter that layer, counted over all passes."""
    policy, entered = HfPolicy(model, Sampling(turn_tokens=TOKENS, threads=1)), []
    await policy.open()
    engine, loop, told = policy._opened().engine, asyncio.get_running_loop(), threading.Event()
    wait = engine.before_layer

    def before_layer():
        if len(entered) == layer:
            loop.call_soon_threadsafe(lambda: (hold.set(True), told.set()))
            told.wait()
        wait()
        entered.append(None)

    engine.before_layer = before_layer
    try:
        yield policy, entered
    finally:
        await policy.close()


async def say(policy):
    conversation = policy.converse(prompt())
    await conversation.reply([])
    return conversation.segments()[0]


async def test_a_pass_waits_at_its_next_layer_and_nothing_is_computed_twice(hold, model):
    async with held_at(None, hold, model) as (policy, needed):
        expected = await say(policy)
    async with held_at(LAYERS + 1, hold, model) as (policy, entered), beside(say(policy)) as turn:
        await until(lambda: hold.is_on)
        assert await stands_still(turn) and len(entered) == LAYERS + 1
        hold.set(False)
        assert await turn == expected
    assert len(entered) == len(needed)


async def test_a_swap_comes_after_the_pass_that_is_held(hold, model):
    async with held_at(LAYERS + 1, hold, model) as (policy, _), beside(say(policy)) as turn:
        await until(lambda: hold.is_on)
        new = make_model(seed=1)
        async with beside(policy.swap(lambda weights: weights.stage_model(new, 1))) as swap:
            await until(lambda: policy._thread._jobs.qsize())
            hold.set(False)
            await swap
        assert versions(await turn) == [0, 0] + [1] * (TOKENS - 2)
        hold.set(True)
        await policy.swap(lambda weights: weights.stage_model(new, 2))


async def test_closing_ends_a_pass_that_is_held(hold, model):
    async with held_at(1, hold, model) as (policy, _):
        turn, thread = asyncio.create_task(say(policy)), policy._thread._thread
        await until(lambda: hold.is_on)
    await until(lambda: not thread.is_alive(), 30)
    with pytest.raises(PolicyError, match="closed"):
        await turn


@pytest.mark.parametrize("dialect", BOTH)
async def test_engines_end_their_piece_and_are_asked_for_no_more(dialect, hold, model, tmp_path):
    async with Rig(model, tmp_path) as rig:
        engine = await rig.engine(dialect)
        await rig.train(engine, turn_tokens=TOKENS)
        expected = await rig.roll_out()

        async def hold_at_the_next(request, handler):
            hold.set(True)
            return await handler(request)

        for updates in (0, 1):
            engine.prompts.clear()
            engine.faults["generate"].append(hold_at_the_next)
            async with beside(rig.roll_out()) as turn:
                await until(lambda: engine.prompts)
                assert await stands_still(turn) and len(engine.prompts) == 1
                if updates:
                    await rig.step()
                hold.set(False)
                segment = await turn
            assert updates or segment == expected
        assert versions(segment) == [0, 0] + [1] * (TOKENS - 2)


async def test_the_trainer_is_stopped_in_its_work_and_can_be_closed_so(hold, model, tmp_path):
    trainer = GrpoTrainer(TrainerSetup(model, Train(threads=1), 0, str(tmp_path)))
    async with beside(trainer.open()):
        await until(lambda: hold._listeners)
        [process] = (
            p for p in psutil.Process().children() if "envfarm_trainer" in str(p.cmdline())
        )
        for is_on in (True, False, True):
            hold.set(is_on)
            await until(lambda: (process.status() == psutil.STATUS_STOPPED) == hold.is_on, 30)
    await trainer.close()
    assert not process.is_running()
