"""The actor that holds one rank: the run's own trainer plugin, on a node that Ray chose."""

import asyncio
import os
import socket
from dataclasses import replace
from typing import Any

import ray

from envfarm import plugins, scratch
from envfarm.cluster.depot import DepotAddress, Parcel
from envfarm.cluster.lease import Leased
from envfarm.cluster.trainers.seating import Spot, interface_of
from envfarm.errors import InputError, TrainerError
from envfarm.policy.learning import Trainer, TrainerSetup
from envfarm.policy.seats import Seat, SeatedTrainer


class Rank(Leased):
    def __init__(self, depot: DepotAddress) -> None:
        self._depot = depot
        self._trainer: Trainer | None = None
        self._listener: socket.socket | None = None
        self._saved: scratch.Scratch | None = None
        context = ray.get_runtime_context()
        gpus = context.get_accelerator_ids().get("GPU", [])
        address = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
        self._spot = Spot(context.get_node_id(), address, gpus)
        if not gpus:
            # Ray leaves them all in view, and `device = "auto"` would take another's.
            os.environ["CUDA_VISIBLE_DEVICES"] = ""

    async def spot(self) -> Spot:
        return self._spot

    async def listen(self) -> int:
        """The port at which the ranks meet. It stays bound, so nothing else can take it first."""
        address = self._spot.address
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        try:
            self._listener = socket.create_server((address, 0), family=family)
        except OSError as error:
            raise TrainerError(f"the trainer cannot listen on {address}: {error}") from None
        return int(self._listener.getsockname()[1])

    async def open(
        self,
        setup: TrainerSetup,
        model: Parcel,
        checkpoint: Parcel | None,
        environment: dict[str, str],
    ) -> None:
        scratch.sweep()
        own = replace(
            setup,
            store=await self._depot.reach(setup.store),
            model=str(await self._depot.fetch_folder(model)),
            model_name=setup.model,
            checkpoint=await self._depot.fetch_folder(checkpoint) if checkpoint else None,
        )
        self._trainer = trainer = plugins.load("trainers", "trainer", setup.config.trainer)(own)
        if setup.config.ranks > 1:
            assert isinstance(trainer, SeatedTrainer)
            trainer.take_seat(self._seat(environment))
        try:
            await trainer.open()
        except InputError as error:
            # The user knows these folders by the controller's names for them.
            message = str(error).replace(own.model, setup.model)
            if own.checkpoint:
                message = message.replace(str(own.checkpoint), str(setup.checkpoint))
            raise InputError(message) from None

    async def ask(self, method: str, *arguments: object) -> Any:
        return await getattr(self._trainer, method)(*arguments)

    async def save(self) -> Parcel | None:
        """What this rank wrote, if it wrote anything. It is kept until `forget_saved`."""
        assert self._trainer
        self._saved = scratch.Scratch()
        await self._trainer.save(folder := self._saved.path / "checkpoint")
        return await self._depot.send_back(folder) if folder.exists() else None

    async def forget_saved(self) -> None:
        if self._saved:
            await asyncio.to_thread(self._saved.remove)

    async def release(self) -> None:
        if self._trainer:
            await self._trainer.close()
        await self.forget_saved()

    def _seat(self, environment: dict[str, str]) -> Seat:
        if interface := interface_of(self._spot.address):
            names = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
            environment = environment | {name: os.environ.get(name, interface) for name in names}
        listener = self._listener.fileno() if self._listener else None
        return Seat(int(environment["RANK"]), environment, listener)
