"""What a node is given: plain values that hold no secret."""

import os
import secrets
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import fsspec
import ray

from envfarm.cluster.depot import bundle, credentials, ray_files
from envfarm.cluster.depot.images import Held, ImageRecord, Original
from envfarm.cluster.depot.keeper import Keeper
from envfarm.cluster.depot.receiver import Receiver, Supplied
from envfarm.cluster.depot.snapshots import SharedSnapshots
from envfarm.cluster.depot.store import Store, StoreFault
from envfarm.config import FarmConfig
from envfarm.errors import FarmError
from envfarm.farm.farm import Farm
from envfarm.paths import home
from envfarm.task import Task


@dataclass(frozen=True)
class Shipment:
    """A task has its own files in it. Only its images lie elsewhere."""

    task: Task
    images: dict[str, ImageRecord | str]
    """By name. Text says why one could not be made."""
    held: tuple[Held, ...] = field(default=(), repr=False)
    """Leases, which stay on the controller."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Shipment, (self.task, self.images)


@dataclass(frozen=True)
class Parcel:
    """A folder on the machine that sent it."""

    path: Path
    version: str = ""
    """Of one from the controller. It changes with the sizes and times of its files."""
    name: str | None = None
    """In the store, if a node put it there."""


@dataclass(frozen=True)
class DepotAddress:
    id: str
    node: str
    """The controller's."""
    marker: str
    """A path that exists in the controller's cache and in no other."""
    url: str
    keeper: Keeper | None
    """None if the cluster is one machine and has no store."""
    is_lasting: bool
    claim_seconds: float
    kernel: Original | None = None

    @property
    def shares_cache(self) -> bool:
        return (home() / self.marker).exists()

    @property
    def card(self) -> str:
        """In a lasting store. It is the run's own, so an earlier run's store cannot pass for it."""
        return f"runs/{self.id}/card"

    @property
    def is_at_home(self) -> bool:
        """Whether the controller's paths mean the same here."""
        return self.keeper is None or this_node() == self.node

    async def check(self) -> None:
        """Raises unless this node reads the store that the controller wrote to."""
        await self._receiver()
        store = Store(self.url, (0.5, 1, 2), seconds=15)
        if self.is_lasting and await store.get(self.card) is None:
            raise StoreFault(
                f"the store {self.url} is not the one that the controller sees;"
                " a folder must be mounted at the same path on every node"
            )

    async def open_farm(self, config: FarmConfig) -> Farm:
        """It is for the caller to enter."""
        assert self.kernel, "Depot.send_runtime comes first"
        await self.check()
        receiver, snapshots = await self._receiver(), None
        if self.keeper:
            uploads = self.is_lasting or not self.shares_cache
            route = receiver.route
            snapshots = SharedSnapshots(*route, self.claim_seconds, self.shares_cache, uploads)
        return Farm(**dict(config)).supplied_by(Supplied(receiver, self.kernel, snapshots))

    async def receive(self, shipment: Shipment) -> Task:
        """Its images are fetched when a farm first needs them."""
        receiver = await self._receiver()
        for name, record in shipment.images.items():
            receiver.learn(name, record)
        return shipment.task

    async def fetch_folder(self, parcel: Parcel) -> Path:
        """The copy stays for as long as this process does."""
        if self.is_at_home:
            return parcel.path
        return await (await self._receiver()).folder(parcel.path, parcel.version)

    async def send_back(self, folder: Path) -> Parcel:
        """The folder must stay until `Depot.receive_folder` is done."""
        if self.is_at_home:
            return Parcel(folder.absolute())
        name = f"runs/{self.id}/{secrets.token_hex(8)}"
        try:
            await bundle.upload((await self._receiver()).route[0], name, folder)
        except OSError as error:
            raise FarmError(f"cannot send {folder}: {error}") from None
        return Parcel(folder, name=name)

    async def reach(self, url: str) -> str:
        """Lets this process and its children open a weight store, by the URL that it returns."""
        await self._receiver()
        if not url.startswith(f"{ray_files.PROTOCOL}://"):
            return url
        if self.is_at_home:
            return served_folder(url)
        os.environ["RAY_ADDRESS"] = ray.get_runtime_context().gcs_address
        return url

    async def _receiver(self) -> Receiver:
        if self.id not in _receivers:
            route = None
            if self.keeper:
                credentials.adopt(await self.keeper.credentials())
                fsspec.register_implementation(ray_files.PROTOCOL, ray_files.RayFiles, clobber=True)
                route = Store(self.url), self.keeper
            _receivers.setdefault(self.id, Receiver(route))
        return _receivers[self.id]


# Each call of an actor's method brings a new copy of the address.
_receivers: dict[str, Receiver] = {}


def this_node() -> str:
    return str(ray.get_runtime_context().get_node_id())


def served_folder(url: str) -> str:
    return "/" + url.partition("://")[2].partition("/")[2]
