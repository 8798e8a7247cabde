from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from envfarm.farm.link import Link


@asynccontextmanager
async def egress(link: Link, allowed: Sequence[str]) -> AsyncIterator[None]:
    yield
