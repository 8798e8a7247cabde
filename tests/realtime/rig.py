"""The real server, with a model that says what it is told to."""

import asyncio
import json
from contextlib import asynccontextmanager, suppress
from random import Random

import aiohttp

from envfarm.config.serve import ServeConfig
from envfarm.episode import Segment
from envfarm.policy.protocol import Reply
from envfarm.policy.responder import Response
from envfarm.serving.server import serve


def segment_of(*ids):
    mask = [False] * (len(ids) - 1) + [True]
    logprobs, versions = [-0.5 * each for each in mask], [each - 1 for each in mask]
    return Segment(token_ids=[*ids], loss_mask=mask, logprobs=logprobs, versions=versions)


def noise(tokens):
    return segment_of(*Random(0).choices(range(50_000), k=tokens))


class Echo:
    """A lineup whose model repeats its prompt, but for a full stop."""

    def __init__(self):
        self.ratings = []

    async def open(self, stack):
        return self

    async def complete(self, request, listener=None):
        reply, ids = Reply(request.prompt.strip(".")), request.prompt.encode()
        segment = segment_of(0, *ids) if request.decoding.with_segment else None
        return Response(reply, (), "stop", 1, model="m", segment=segment)

    def names(self):
        return ["m"]

    def health(self):
        return {}

    def rated(self, answer, model, reward):
        self.ratings.append((model, reward))

    async def tend(self, url):
        pass


class Client:
    def __init__(self, base, session, lineup):
        self.base, self.session, self.ratings = base, session, lineup.ratings

    async def post(self, path, data):
        async with self.session.post(f"/v1/{path}", data=data) as response:
            return response.status, await response.json()

    async def ask(self, prompt="hi", **more):
        status, answer = await self.post("completions", json.dumps({"prompt": prompt} | more))
        assert status == 200
        return answer["id"]

    async def rate(self, id_, rating="accept", **more):
        """Whether it was recorded, or else the status."""
        status, said = await self.post("feedback", json.dumps({"id": id_, "rating": rating} | more))
        return said["recorded"] if status == 200 else status

    async def counts(self):
        async with self.session.get("/health") as response:
            return (await response.json())["answers"]


@asynccontextmanager
async def served(folder=None, release=None, **settings):
    realtime = folder and {"dir": str(folder)} | settings
    config, lineup = ServeConfig(policy="m", realtime=realtime, release=release), Echo()
    url = asyncio.get_running_loop().create_future()
    serving = asyncio.create_task(serve(config, lineup, url.set_result))
    try:
        await asyncio.wait([url, serving], return_when=asyncio.FIRST_COMPLETED)
        base = (url if url.done() else serving).result().removesuffix("v1")
        async with aiohttp.ClientSession(base) as session:
            yield Client(base, session, lineup)
    finally:
        serving.cancel()
        with suppress(asyncio.CancelledError):
            await serving
