"""What a run is doing now. The controller updates this, and a display reads it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from envfarm.farm.farm import Census


@dataclass(eq=False)
class Stage:
    name: str
    total: int | None
    done: int = 0
    detail: str = ""


@dataclass
class Progress:
    stages: tuple[Stage, ...] = ()
    census: Callable[[], Census] = field(default=lambda: Census(0, 0, 0, 0, 0))
    cluster: Callable[[], Any] | None = None
    """On a cluster, the counts of its hosts, pools and groups."""

    @contextmanager
    def stage(self, name: str, total: int | None = None) -> Iterator[Stage]:
        stage = Stage(name, total)
        self.stages += (stage,)
        try:
            yield stage
        finally:
            self.stages = tuple(other for other in self.stages if other is not stage)
