"""One farm for all that a tool runs on one event loop, so that its VMs share a memory budget."""

import asyncio

from envfarm.config import FarmConfig
from envfarm.farm.farm import Farm


class _Keeper:
    """Holds a farm open until its task is cancelled, which `asyncio.run` does as it ends."""

    def __init__(self, config: FarmConfig) -> None:
        self.opened: asyncio.Future[Farm] = asyncio.get_running_loop().create_future()
        self.task = asyncio.create_task(self._keep(config))

    async def _keep(self, config: FarmConfig) -> None:
        try:
            async with Farm(**config.model_dump()) as farm:
                self.opened.set_result(farm)
                await asyncio.Event().wait()
        except Exception as error:
            if self.opened.done():
                raise
            self.opened.set_exception(error)
        finally:
            self.opened.cancel()


_keepers: dict[tuple[asyncio.AbstractEventLoop, FarmConfig], _Keeper] = {}


async def shared_farm(config: FarmConfig) -> Farm:
    """It closes with the loop. One that failed to open is tried again by the next caller."""
    key = asyncio.get_running_loop(), config
    if key not in _keepers:
        _keepers[key] = _Keeper(config)
        _keepers[key].task.add_done_callback(lambda _: _keepers.pop(key))
    return await asyncio.shield(_keepers[key].opened)


async def close_shared_farm(config: FarmConfig) -> None:
    """For a loop that goes on, as a notebook's does. An open farm never reads an image again."""
    if keeper := _keepers.get((asyncio.get_running_loop(), config)):
        keeper.task.cancel()
        await asyncio.wait([keeper.task])
