"""Reserves every rank's resources at once, so that two runs never hold half a trainer each."""

import asyncio
import logging
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress

from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group

from envfarm.cluster.driver import LOCAL
from envfarm.cluster.session import Node, Session
from envfarm.config.size import SizeConfig
from envfarm.errors import InputError, TrainerError

_log = logging.getLogger(__name__)

_QUIET_SECONDS = 10.0
_RAYS_UNITS = 10_000


def check_resources(resources: Mapping[str, float], config: SizeConfig) -> None:
    gpus = resources.get("GPU", 0)
    if gpus > 1 or (config.ranks > 1 and 0 < gpus < 1):
        raise InputError(
            f"cluster.trainer: GPU is {gpus:g}, but a rank takes one GPU; train.ranks says how many"
        )
    if config.device.startswith("cuda:"):
        raise InputError('train.device: with cluster.trainer, Ray picks the GPUs; set it to "cuda"')
    if config.device == "cuda" and not gpus:
        raise InputError('cluster.trainer: train.device is "cuda", so add GPU = 1')
    for name, amount in resources.items():
        if amount * _RAYS_UNITS < 1 or (amount > 1 and amount % 1):
            raise InputError(f"cluster.trainer.{name}: Ray takes 0.0001 to 1, or a whole number")


@asynccontextmanager
async def reserved(session: Session, ranks: int) -> AsyncIterator[PlacementGroup]:
    """It waits for an autoscaler or another job, unless the cluster is this run's own."""
    config = session.config
    lack = shortage(await session.nodes(), config.trainer, ranks)
    if lack and config.address == LOCAL:
        raise InputError(f"cluster.trainer: {lack}")
    try:
        group = placement_group([dict(config.trainer)] * ranks, "PACK")
    except ValueError as error:
        raise InputError(f"cluster.trainer: {error}") from None
    try:
        if lack or not await _is_ready(group, _QUIET_SECONDS):
            await _wait_for_room(session, group, lack)
        yield group
    finally:
        await asyncio.to_thread(remove_placement_group, group)


async def _wait_for_room(session: Session, group: PlacementGroup, lack: str | None) -> None:
    seconds, taken = session.config.outage_seconds, "the resources are in use"
    _log.warning("cluster.trainer: %s; waiting up to %g s for room", lack or taken, seconds)
    if await _is_ready(group, seconds):
        return
    if lack := shortage(await session.nodes(), session.config.trainer, group.bundle_count):
        raise InputError(f"cluster.trainer: {lack}")
    raise TrainerError(f"cluster.trainer: {taken}, by the pools or by another job")


async def _is_ready(group: PlacementGroup, seconds: float) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await group.ready()
            return True
    return False


def shortage(nodes: Sequence[Node], resources: Mapping[str, float], ranks: int) -> str | None:
    """Why the ranks would not fit on these nodes, even if they were idle."""
    totals = [node.resources for node in nodes if not node.is_draining]
    if missing := [name for name in resources if not any(each.get(name) for each in totals)]:
        return f"no node has the resource {missing[0]!r}"
    room = sum(
        min(_units(each.get(name, 0)) // _units(amount) for name, amount in resources.items())
        for each in totals
    )
    each_rank = ", ".join(f"{name} = {amount:g}" for name, amount in resources.items())
    if room < ranks:
        return f"train.ranks is {ranks}, but the nodes have room for {room} with {each_rank}"
    return None


def _units(amount: float) -> int:
    return round(amount * _RAYS_UNITS)
