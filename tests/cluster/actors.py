"""Actors for the tests of sessions and leases."""

import asyncio
import os
import time
from pathlib import Path

from envfarm.cluster.lease import Leased


class Probe(Leased):
    def __init__(self, released=None):
        self._released = released
        self._cancelled = asyncio.Event()
        self._waiting = asyncio.Event()

    async def pid(self):
        return os.getpid()

    async def fail(self, error):
        raise error

    async def block(self, seconds):
        time.sleep(seconds)

    async def wait(self):
        self._waiting.set()
        try:
            await asyncio.Event().wait()
        finally:
            self._cancelled.set()

    async def until_waiting(self):
        await self._waiting.wait()

    async def until_cancelled(self):
        await self._cancelled.wait()

    async def release(self):
        if self._released:
            Path(self._released).touch()
