"""What the controller knows of hosts and pools. Ray is behind these, or a simulation."""

from typing import Protocol

from envfarm.controller.group import GroupRequest
from envfarm.errors import FarmError
from envfarm.runs.packing import AnyGroup


class HostLost(FarmError):
    """It died, or its lease ran out. Its groups run again elsewhere."""


class PoolLost(FarmError):
    """It died under a group, which runs again on another. No episode is blamed."""


class PoolLink(Protocol):
    """One copy of the policy."""

    @property
    def name(self) -> str: ...


class HostLink(Protocol):
    @property
    def name(self) -> str:
        """A host that comes back has a new one."""

    async def run_group(self, request: GroupRequest, pool: PoolLink | None) -> AnyGroup:
        """Raises `HostLost`, `PoolLost`, or what `GroupRunner` does. Cancelling it ends the group.

        `pool` is None for a policy that each host runs for itself.
        """
