"""The real server with the official client, and a real publisher whose versions can be checked."""

import asyncio
import copy
from contextlib import asynccontextmanager, suppress
from functools import partial
from itertools import count

import pytest
import torch

from envfarm.config import Train
from envfarm.config.serve import ServeConfig
from envfarm.policy.learning import Feed, TrainerSetup
from envfarm.runs.newest_weights import whereabouts
from envfarm.serving.lineup import OnePolicy
from envfarm.serving.server import serve
from envfarm_trainer.publisher import Publisher
from envfarm_trainer.trainee import Trainee

HI = [{"role": "user", "content": "hi"}]
# The client says this of /v1/completions.
LEGACY = pytest.mark.filterwarnings("ignore:deprecated$:DeprecationWarning")


def refused(match=None):
    import openai

    return pytest.raises(openai.BadRequestError, match=match)


def client_for(url, key="none"):
    import openai  # Here, as it would slow the collection of the quick subset.

    direct = openai.DefaultAsyncHttpxClient(trust_env=False)
    return openai.AsyncOpenAI(base_url=url, api_key=key, max_retries=0, http_client=direct)


def served(policy, store=None, sampling=None, **settings):
    config = ServeConfig(policy=policy, sampling={"threads": 1} | (sampling or {}), serve=settings)
    return running(config, OnePolicy(config, store and partial(whereabouts, str(store))))


@asynccontextmanager
async def running(config, lineup):
    """Yields a client, whose `serving` is the server's task."""
    url = asyncio.get_running_loop().create_future()
    serving = asyncio.create_task(serve(config, lineup, url.set_result))
    try:
        await asyncio.wait([url, serving], return_when=asyncio.FIRST_COMPLETED)
        async with client_for(url.result() if url.done() else serving.result()) as client:
            client.serving = serving
            yield client
    finally:
        serving.cancel()
        with suppress(asyncio.CancelledError):
            await serving


async def health(client):
    return await client.get(str(client.base_url).replace("v1/", "health"), cast_to=object)


async def reaches(client, **wanted):
    async with asyncio.timeout(300):
        while not wanted.items() <= (await health(client)).items():
            assert not client.serving.done()
            await asyncio.sleep(0.02)


class Versions:
    """Publishes weights that differ enough for a log-prob to tell which version gave it."""

    def __init__(self, model, store, feed=None, size=0.05, full_every=8):
        config = Train(threads=1, weights={"full_every": full_every})
        self.setup, self.size = TrainerSetup(model, config, 0, str(store)), size
        self.trainee, self.feed = Trainee(self.setup), feed or Feed("float32")
        self.models = {0: copy.deepcopy(self.trainee.model)}
        self.restart()

    def restart(self):
        self.publisher = Publisher(self.trainee, self.setup, self.feed)

    @torch.no_grad()
    def move(self, version):
        for parameter in self.trainee.model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=self.size)
        self.models[version] = copy.deepcopy(self.trainee.model)

    async def publish(self, version):
        if version:
            self.move(version)
        await asyncio.to_thread(self.publisher.publish, version)

    @torch.no_grad()
    def gaps(self, said, shift=0):
        """Of each token's log-prob, from that of the version that it names."""
        prompt, tokens = said
        ids = torch.tensor([*prompt, *(id_ for id_, _, _ in tokens)])
        tables = {
            version: self.models[version + shift](ids[None]).logits[0].log_softmax(-1)
            for version in {version for _, _, version in tokens}
        }
        places = enumerate(tokens, len(prompt) - 1)
        return torch.tensor([abs(tables[v][at, id_] - logprob) for at, (id_, logprob, v) in places])


async def say(client, seed=0, tokens=12):
    """A streamed completion's prompt, and its tokens as (id, log-prob, version)."""
    prompt, found, finish = [40 + seed % 50, 41, 42], [], None
    options = {"max_tokens": tokens, "seed": seed, "logprobs": 0, "stream": True}
    async for chunk in await client.completions.create(model="", prompt=prompt, **options):
        if listed := chunk.choices[0].logprobs:
            found += zip(
                listed.token_ids, listed.token_logprobs, listed.weight_versions, strict=True
            )
        finish = chunk.choices[0].finish_reason
    assert finish == ("length" if len(found) == tokens else "stop")
    assert {version for _, _, version in found} <= set(chunk.weight_versions)
    return prompt, found


@asynccontextmanager
async def steady_load(client, streams, tokens):
    """Yields the list of what has been said. Any request that fails is raised."""
    said, seeds, is_over = [], count(), False

    async def keep_asking():
        while not is_over:
            said.append(await say(client, next(seeds), tokens))

    async with asyncio.TaskGroup() as group:
        for _ in range(streams):
            group.create_task(keep_asking())
        yield said
        is_over = True


def versions_in(*said):
    return {version for _, tokens in said for _, _, version in tokens}
