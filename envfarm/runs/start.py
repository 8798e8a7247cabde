"""What a stored submission is relative to, so that a regrade can tell if it still applies."""

from contextlib import suppress
from typing import Self

from pydantic import BaseModel

from envfarm import cache
from envfarm.errors import InputError
from envfarm.farm.images import content_digest
from envfarm.files import digest
from envfarm.task import Carry, Task


class Start(BaseModel):
    """A digest that a run did not store matches any."""

    carry: Carry = "files"
    workspace_digest: str | None = None
    image_digest: str | None = None
    setup_digest: str | None = None

    @classmethod
    def of(cls, task: Task) -> Self:
        services = [service.command for service in task.services]
        return cls(
            carry=task.carry,
            workspace_digest=digest(task.workspace),
            image_digest=_image_digest(task.image),
            setup_digest=cache.key(task.setup, services),
        )

    def what_changed(self, now: Self) -> str | None:
        parts = {
            "workspace": (self.workspace_digest, now.workspace_digest),
            "image": (self.image_digest, now.image_digest),
            "setup or a service": (self.setup_digest, now.setup_digest),
        }
        return next((name for name, (old, new) in parts.items() if old not in (None, new)), None)


def _image_digest(image: str) -> str | None:
    # A recipe that is deleted during a run must not cost the run its episodes.
    with suppress(InputError):
        return content_digest(image)
    return None
