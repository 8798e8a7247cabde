"""Plays a script against a cache whose loads end only when the script says so."""

import asyncio

from cache import AsyncCache


class Stage:
    """Its public methods are the script's verbs. Callers and loads are numbered from 0."""

    def __init__(self):
        self.cache = AsyncCache(self._load)
        self.keys, self.loads, self.callers = [], [], []

    async def _load(self, key):
        self.keys.append(key)
        self.loads.append(asyncio.get_running_loop().create_future())
        return await self.loads[-1]

    def get(self, key):
        self.callers.append(asyncio.create_task(self.cache.get(key)))

    def invalidate(self, key):
        self.cache.invalidate(key)

    def cancel(self, caller):
        self.callers[int(caller)].cancel()

    def finish(self, load, value=None):
        self.loads[int(load)].set_result(value)

    def fail(self, load):
        self.loads[int(load)].set_exception(OSError(f"load {load} failed"))


def outcome(caller):
    if not caller.done():
        return "waiting"
    return "cancelled" if caller.cancelled() else str(caller.exception() or caller.result())


async def perform(script):
    stage = Stage()
    for verb, *words in map(str.split, script.split(";")):
        getattr(stage, verb)(*words)
        for _ in range(50):
            await asyncio.sleep(0)
    return {"loaded": stage.keys, "callers": [outcome(caller) for caller in stage.callers]}


def play(script):
    return asyncio.run(perform(script))
