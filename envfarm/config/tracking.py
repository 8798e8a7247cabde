"""Where a run's metrics go, besides its directory."""

from typing import Annotated

from pydantic import Field

from envfarm.config.base import Table
from envfarm.inputs import matching

_WandbName = Annotated[
    str, matching(r"[^/\\#?%:\x00-\x1f]{1,128}", r"up to 128 characters, with none of / \ # ? % :")
]
_Host = Annotated[str, matching(r"[A-Za-z0-9_.:-]{1,253}", "a host name or an IP address")]


class Tracking(Table):
    """`[tracking]`. Keys, and W&B's server, come from the environment, and so are never stored."""

    tensorboard: bool = False
    wandb: bool = False
    project: _WandbName | None = None
    entity: _WandbName | None = None
    prometheus_port: int | None = Field(default=None, ge=0, le=65535)
    prometheus_host: _Host = "127.0.0.1"

    @property
    def trackers(self) -> list[str]:
        return [name for name in ("tensorboard", "wandb") if getattr(self, name)]
