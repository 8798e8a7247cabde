"""What a rollout needs of a policy whose conversations are in another process."""

from typing import Protocol, runtime_checkable

from envfarm.policy.protocol import Policy


class Visit(Policy, Protocol):
    """The policy for one rollout."""

    async def collect(self) -> None:
        """After the last turn. It fetches the tokens, for `segments` to return."""

    def leave(self) -> None:
        """However the rollout ended."""


@runtime_checkable
class DistantPolicy(Protocol):
    def visit(self) -> Visit: ...
