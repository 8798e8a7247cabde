"""The real server, in front of a responder whose requests last as long as a test wants."""

import asyncio
from contextlib import asynccontextmanager, suppress
from types import SimpleNamespace

from envfarm.config.serve import ServeConfig
from envfarm.serving import access
from envfarm.serving.queueing import Queued
from envfarm.serving.server import listening
from serving.scripted import HELLO, Scripted, post, until


@asynccontextmanager
async def live(policy="hf:model", key=None, port=0, **settings):
    config, responder = ServeConfig(policy=policy, serve=settings), Scripted()
    queue, listener = Queued.of(responder, config), access.listen("127.0.0.1", port)
    port = listener.getsockname()[1]
    responder.gate.clear()

    @asynccontextmanager
    async def request():
        before = queue.taken
        _, writer = await asyncio.open_connection("127.0.0.1", port)
        try:
            writer.write(post(HELLO))
            await until(lambda: queue.taken > before)
            yield
        finally:
            writer.close()
        await until(lambda: queue.taken <= before)

    with listener:
        async with listening(listener, queue, "model", config.serve, key, dict):
            url = f"http://127.0.0.1:{port}/v1"
            yield SimpleNamespace(url=url, port=port, queue=queue, request=request)


@asynccontextmanager
async def beside(work):
    task = asyncio.ensure_future(work)
    try:
        yield task
    finally:
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task


async def stands_still(task, seconds=0.3):
    return not (await asyncio.wait([task], timeout=seconds))[0]
