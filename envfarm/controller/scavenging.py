"""A run that has a server's hardware only while that has no live traffic."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine
from typing import Any

from envfarm import yielding
from envfarm.config.serve import engine_ports
from envfarm.controller.concurrency import task_group
from envfarm.controller.midtraining import MidtrainingJob
from envfarm.controller.plan import Plan
from envfarm.controller.progress import Progress, Stage
from envfarm.errors import InputError
from envfarm.inputs import naming
from envfarm.serving.load import LoadWatch

_log = logging.getLogger("envfarm.scavenging")

_SHOW_SECONDS = 0.5


async def scavenge(
    plan: Plan, progress: Progress, run: Callable[[], Coroutine[Any, Any, None]]
) -> None:
    hold, began = yielding.Hold(), time.monotonic()
    with naming("sampling.yield_to"):
        watch = await _watch_for(plan, hold)
    token = yielding.current.set(hold)
    try:
        with progress.stage("scavenging") as stage:
            async with task_group() as beside:
                running = beside.create_task(run())
                beside.create_task(_lifting_at_the_end(watch, hold, stage, running))
    finally:
        yielding.current.reset(token)
        _log.info("yielded for %.0f s of %.0f s", hold.seconds, time.monotonic() - began)


async def _watch_for(plan: Plan, hold: yielding.Hold) -> LoadWatch:
    config = plan.config
    assert config.sampling.yield_to
    if config.cluster:
        raise InputError("a run on a cluster cannot yield; leave out [cluster] or this key")
    if not (isinstance(plan.start, MidtrainingJob) or getattr(plan.start, "can_yield", False)):
        raise InputError(f"policy {config.policy} cannot yield; hf:, vllm: and sglang: can")
    watch = LoadWatch(config.sampling.yield_to)
    load = await watch.first()
    # By port, as one host has many names.
    if config.train and (shared := {*engine_ports(config.policy or "")} & {*load.engine_ports}):
        raise InputError(
            f"the server uses an engine on port {min(shared)}, and training would replace its"
            " weights; give this run engines of its own, on other ports"
        )
    hold.set(load.busy)
    return watch


async def _lifting_at_the_end(
    watch: LoadWatch, hold: yielding.Hold, stage: Stage, running: asyncio.Task[None]
) -> None:
    """Ctrl-C cancels this too, so that nothing holds up the run as it winds down."""
    began = time.monotonic()
    try:
        async with task_group() as beside:
            following = beside.create_task(watch.follow(hold))
            while not (await asyncio.wait([running], timeout=_SHOW_SECONDS))[0]:
                now = "yielding" if hold.is_on else "running"
                share = min(hold.seconds / (time.monotonic() - began), 1)
                stage.detail = f"({now}, has yielded {share:.0%} of the time)"
            following.cancel()
    finally:
        hold.set(False)
