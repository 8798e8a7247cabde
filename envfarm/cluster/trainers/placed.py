"""A trainer whose ranks are actors. Each gets every request, and the first failure ends all."""

import asyncio
import logging
import re
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from envfarm.cluster.depot import Depot
from envfarm.cluster.session import ActorLost, Session, call
from envfarm.cluster.trainers.rank import Rank
from envfarm.cluster.trainers.reservation import reserved
from envfarm.cluster.trainers.seating import Spot, environments
from envfarm.controller.concurrency import concurrently
from envfarm.episode import Group, Segment
from envfarm.errors import InputError, TrainerError
from envfarm.policy.hub import model_folder
from envfarm.policy.learning import Feed, TrainerSetup

_log = logging.getLogger(__name__)

# How a rank dies when another has left in the middle of a collective.
_ECHO = re.compile(r"gloo|nccl|Dist(Network|Store|Backend)Error", re.IGNORECASE)

_Request = Callable[[int, Any], Any]
"""Takes a rank's number and its actor, and makes a call."""


class PlacedTrainer:
    def __init__(self, setup: TrainerSetup, session: Session, depot: Depot) -> None:
        self._setup = setup
        self._session = session
        self._depot = depot
        self._stack = AsyncExitStack()
        self._actors: list[Any] = []
        self._nodes: list[str] = []
        self._turn = asyncio.Lock()
        self._failure: Exception | None = TrainerError("the trainer is not open")

    async def open(self) -> None:
        setup, depot = self._setup, self._depot
        spots = await self._place()
        model = await depot.send_folder(await asyncio.to_thread(model_folder, setup.model))
        checkpoint = await depot.send_folder(setup.checkpoint) if setup.checkpoint else None
        self._failure = None
        port = await self._of(0, self._actors[0].listen.remote()) if len(spots) > 1 else 0
        own = environments(spots, port)
        await self._all(lambda rank, actor: actor.open.remote(setup, model, checkpoint, own[rank]))

    async def close(self) -> None:
        self._failure = self._failure or TrainerError("the trainer is not open")
        await self._dismiss()
        await self._stack.aclose()

    async def publish(self, feed: Feed) -> None:
        await self._ask("publish", feed)

    async def reference_kl(self, rollouts: Sequence[Sequence[Segment]]) -> list[float]:
        return list(await self._ask("reference_kl", rollouts))

    async def step(self, groups: Sequence[Group]) -> dict[str, float]:
        return dict(await self._ask("step", groups))

    async def save(self, directory: Path) -> None:
        for parcel in filter(None, await self._all(lambda _, actor: actor.save.remote())):
            await self._depot.receive_folder(parcel, directory)
        await self._all(lambda _, actor: actor.forget_saved.remote())

    async def _place(self) -> list[Spot]:
        session, ranks = self._session, self._setup.config.ranks
        group = await self._stack.enter_async_context(reserved(session, ranks))
        chosen = ray.util.placement_group_table(group)["bundles_to_node_id"]
        # Neighbours share a node. The first rank writes, which is cheapest beside the controller.
        bundles = sorted(chosen, key=lambda each: (chosen[each] != session.home, chosen[each]))
        nodes = {node.id: node for node in await session.nodes() if node.id in chosen.values()}
        await concurrently(session.check_node(node) for node in nodes.values())
        for bundle in bundles:
            self._nodes.append(nodes[id_].name if (id_ := chosen[bundle]) in nodes else id_[:6])
            actor = session.spawn(
                Rank,
                self._depot.address,
                resources=session.config.trainer,
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, bundle),
            )
            self._actors.append(actor)
        _log.info("trainer: on %s", ", ".join(dict.fromkeys(self._nodes)))
        return await concurrently(self._of(n, a.spot.remote()) for n, a in enumerate(self._actors))

    async def _ask(self, method: str, value: object, *others: object) -> Any:
        """The first rank's answer. `value` is serialised once, and crosses to each node once."""
        stored = await asyncio.to_thread(ray.put, value)
        return (await self._all(lambda _, actor: actor.ask.remote(method, stored, *others)))[0]

    async def _all(self, request: _Request) -> list[Any]:
        """A request whose caller is cancelled goes on, or the ranks would fall out of step."""
        asking = asyncio.create_task(self._in_turn(request))
        asking.add_done_callback(lambda task: task.cancelled() or task.exception())
        return await asyncio.shield(asking)

    async def _in_turn(self, request: _Request) -> list[Any]:
        async with self._turn:
            if self._failure:
                raise self._failure
            calls = [self._of(n, request(n, actor)) for n, actor in enumerate(self._actors)]
            answers = list(map(asyncio.create_task, calls))
            failure = await first_cause(answers, self._session.config.lease_seconds)
            if failure is None:
                return [answer.result() for answer in answers]
            self._failure = self._failure or failure
            await self._dismiss()
            await asyncio.gather(*answers, return_exceptions=True)
            raise self._failure

    async def _of(self, rank: int, answer: Any) -> Any:
        try:
            return await call(answer)
        except ActorLost as loss:
            raise TrainerError(
                f"rank {rank} of the trainer was lost on node {self._nodes[rank]} ({loss});"
                " --resume goes on from the last checkpoint"
            ) from None
        except (InputError, TrainerError) as error:
            raise type(error)(f"{error} (on node {self._nodes[rank]})") from None

    async def _dismiss(self) -> None:
        await asyncio.gather(*map(self._session.dismiss, self._actors))
        self._actors = []


class PlacedEngineTrainer(PlacedTrainer):
    def __init__(
        self, setup: TrainerSetup, session: Session, depot: Depot, replays_routes: bool
    ) -> None:
        super().__init__(setup, session, depot)
        self.replays_routes = replays_routes

    async def logprobs(self, segments: Sequence[Segment], version: int) -> list[float] | None:
        values: list[float] | None = await self._ask("logprobs", segments, version)
        return values


async def first_cause(answers: Sequence[asyncio.Task[Any]], patience: float) -> Exception | None:
    """None if all succeed. Ray may report a lost rank long after the others have missed it."""
    echo = None
    with suppress(TimeoutError):
        async with asyncio.timeout(None) as deadline:
            for answer in asyncio.as_completed(answers):
                try:
                    await answer
                except Exception as error:
                    if not _ECHO.search(str(error)):
                        return error
                    if echo is None:
                        deadline.reschedule(asyncio.get_running_loop().time() + patience)
                    echo = echo or error
    return echo
