"""Where a run's metrics go, besides its directory."""

from typing import Annotated

from envfarm.config.base import Table
from envfarm.inputs import matching

_WandbName = Annotated[
    str, matching(r"[^/\\#?%:\x00-\x1f]{1,128}", r"up to 128 characters, with none of / \ # ? % :")
]


class Tracking(Table):
    """`[tracking]`. W&B's key and server come from its own settings, and so are never stored."""

    tensorboard: bool = False
    wandb: bool = False
    project: _WandbName | None = None
    entity: _WandbName | None = None

    @property
    def trackers(self) -> list[str]:
        return [name for name in ("tensorboard", "wandb") if getattr(self, name)]
