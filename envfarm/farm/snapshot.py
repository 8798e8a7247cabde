"""Snapshots: saved machines that clones are restored from."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from envfarm.cache import Entry
from envfarm.farm.admission import Forecast
from envfarm.farm.backends.protocol import MachineSpec
from envfarm.farm.context import Context
from envfarm.files import Tree
from envfarm.scratch import Scratch

if TYPE_CHECKING:
    from envfarm.farm.vm import VM

Step = Callable[["VM"], Awaitable[None]]


@dataclass(frozen=True, eq=False)
class Saved:
    """A backend's files. They last as long as this object."""

    spec: MachineSpec
    folder: Entry | Scratch
    origin: str
    """The fingerprint of the backend that can restore them."""
    build: str = ""
    """Differs each time that it is built, as what set-up makes may."""
    relaunch: tuple[Step, ...] = ()
    """Starts the processes again, in each clone, where a backend saves only files."""
    reboots: bool = False
    """Only its disk is used: each clone boots from that."""
    is_untrusted: bool = False
    """A policy has acted on it, so a clone that does not start may be the guest's fault."""
    forecast: Forecast = field(default_factory=Forecast)

    def is_intact(self) -> bool:
        entries = (self.folder, self.spec.image.entry)
        return all(entry.is_intact() for entry in entries if isinstance(entry, Entry))


@dataclass(frozen=True)
class Snapshot:
    """Pass it to `Farm.restore`. Its fields are not public."""

    saved: Saved
    workspace: Tree = field(default_factory=dict, repr=False)
    """Written after each restore, so that many tasks can share one image's memory."""
    is_watched: bool = False
    """Whether the workspace was marked before the save, so that clones mark only `workspace`."""
    context: Context = field(default_factory=Context)
    park: bool = True
    egress: tuple[str, ...] = ()
