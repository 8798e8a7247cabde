"""Pools without Ray or VMs: actors in this process, behind pickles, and a host that only talks."""

import asyncio
import pickle
from contextlib import AsyncExitStack
from types import SimpleNamespace

from envfarm.cluster.calls import ActorLost
from envfarm.cluster.lease import Leased
from envfarm.cluster.pools import Pools
from envfarm.cluster.runner import ClusterRunner
from envfarm.cluster.session import Node
from envfarm.config import RunConfig
from envfarm.config.cluster import ClusterConfig
from envfarm.controller.group import GroupRequest
from envfarm.controller.learner import Learner
from envfarm.episode import Episode, Group, Segment, Status
from envfarm.errors import InputError
from envfarm.policy.learning import TrainerSetup
from envfarm.policy.loading import load_policy
from envfarm.policy.protocol import Feed, Prompt, Reply
from support import add_task

TOY = "cluster.pooling:Toy"


class Toy:
    """A token is a character. `loading` stands for the store, and `thinking` for the sampler."""

    model = "toy"

    def __init__(self, argument, sampling):
        self.argument, self.version, self.open_conversations = argument, 0, 0
        self.loading = self.thinking = at_once

    def check(self, task):
        pass

    async def open(self):
        if self.argument == "broken":
            raise InputError("cannot load model broken: no such tensor")

    async def close(self):
        pass

    def feed(self):
        return Feed("bfloat16" if self.argument == "half" else "float32")

    async def load_weights(self, store, version):
        await self.loading(version)
        self.version = version

    def converse(self, prompt):
        return _Chat(self, prompt)


async def at_once(*_):
    pass


async def for_ever(*_):
    await asyncio.Future()


def raising(error):
    async def fail(*_):
        raise error

    return fail


class _Chat:
    def __init__(self, policy, prompt):
        self.policy, self.contexts = policy, []
        self.restart(prompt.task.instruction)
        policy.open_conversations += 1
        policy.prompt = prompt

    async def reply(self, results):
        await self.policy.thinking()
        self.contexts[-1] += [(ord(c), -1) for c in "".join(results)] + [(1, self.policy.version)]
        return Reply(f"{len(self.contexts[-1])} tokens", sampled_tokens=1)

    async def summarise(self):
        return await self.reply(["Sum up."])

    def restart(self, instruction):
        self.contexts.append([(ord(c), -1) for c in instruction])

    def close(self):
        self.policy.open_conversations -= 1

    def segments(self):
        return [
            Segment(
                token_ids=[token for token, _ in context],
                loss_mask=[version >= 0 for _, version in context],
                logprobs=[-0.1 * (version >= 0) for _, version in context],
                versions=[version for _, version in context],
            )
            for context in self.contexts
        ]


class Handle:
    def __init__(self, actor, is_placed):
        self.actor, self.calls, self.bytes = actor, [], 0
        self.placed, self.killed = asyncio.Event(), asyncio.get_running_loop().create_future()
        if is_placed:
            self.placed.set()

    def __getattr__(self, method):
        return SimpleNamespace(remote=lambda *args: asyncio.create_task(self._call(method, args)))

    def kill(self):
        if not self.killed.done():
            self.killed.set_result(None)

    async def _call(self, method, args):
        self.calls.append(method)
        work = asyncio.create_task(self._work(method, args))
        try:
            await asyncio.wait([work, self.killed], return_when=asyncio.FIRST_COMPLETED)
        finally:
            work.cancel()
        if not work.done():
            raise ActorLost("it was killed")
        return work.result()

    async def _work(self, method, args):
        await (asyncio.Future() if self.killed.done() else self.placed.wait())
        try:
            return self._sent(await getattr(self.actor, method)(*self._sent(args)))
        except Exception as error:
            raise self._sent(error) from None

    def _sent(self, value):
        self.bytes += len(data := pickle.dumps(value))
        return pickle.loads(data)


class Session:
    """Its one node has every resource but `nowhere`."""

    home = "home"
    config = ClusterConfig(address="local")

    def __init__(self):
        self.handles, self.arguments = [], []

    def spawn(self, cls, *args, node=None, resources=None, **options):
        self.arguments.append(args)
        self.handles.append(Handle(cls(*args), is_placed="nowhere" not in (resources or {})))
        return self.handles[-1]

    async def nodes(self):
        return [Node("home", "127.0.0.1", {"CPU": 1}, is_draining=False)]

    async def dismiss(self, handle):
        if isinstance(handle.actor, Leased) and not handle.killed.done():
            await handle.actor.release()
        handle.kill()


class Depot:
    address = property(lambda self: self)

    async def reach(self, url):
        return url

    async def send_folder(self, path):
        return path

    async def fetch_folder(self, parcel):
        return parcel


class Trainer:
    def __init__(self):
        self.published = 0

    async def publish(self, feed):
        self.published += 1


def prompt(seed=0, task=None):
    return Prompt(task or add_task(), "Be brief.", [], max_tokens=500, seed=seed)


class Host:
    """A group is one conversation of two turns."""

    name = "host"

    def __init__(self, policy):
        self.policy, self.given = policy, []

    async def run_group(self, request, pool):
        self.given.append(pool.name)
        async with self.policy.using(pool) as policy:
            visit = policy.visit()
            try:
                conversation = visit.converse(prompt())
                await conversation.reply([])
                await conversation.reply(["go on"])
                await visit.collect()
            finally:
                visit.leave()
        segments = conversation.segments()
        episode = Episode(id="0", task="add", status=Status.FINISHED, segments=segments)
        return Group(id=request.id, task="add", episodes=[episode])


class Pooled(AsyncExitStack):
    async def start(self, policy=TOY, pools=(), trains=False, cluster=(), **keys):
        """A pool is a name, or its table. `trains` may make a trainer from its setup."""
        tables = [{"name": pool} if isinstance(pool, str) else pool for pool in pools]
        keys |= {"cluster": {"address": "local", "pools": tables, **dict(cluster)}}
        keys = {"train": {} if trains else None, "group_size": 2} | keys
        config = RunConfig(tasks="-", policy=policy, **keys)
        self.session, self.runner = Session(), ClusterRunner(config)
        own = load_policy(policy, config.sampling)
        self.pools = Pools(own, config, self.session, Depot(), self.runner)
        self.policy, self.host = self.pools.stand_in, Host(self.pools.for_hosts)
        self.runner.add_host(self.host)
        self.push_async_callback(self.policy.close)
        if trains:
            setup = TrainerSetup("toy", config.train, 0, "store")
            self.trainer, setup = (Trainer(), setup) if trains is True else trains(setup)
            self.learner = Learner(self.trainer, self.policy, setup)
        self.before_opening(self.policy)
        await self.policy.open()
        if trains:
            await self.learner.start()
        return self

    def before_opening(self, policy):
        pass

    def link(self, name="main"):
        return next(keeper.pool for keeper in self.pools.crew.keepers if keeper.seat.name == name)

    def copy(self, name="main"):
        return self.link(name).actor.actor.policy

    def using(self, name="main"):
        return self.pools.for_hosts.using(self.link(name))

    @property
    def versions(self):
        return {keeper.seat.name: keeper.version for keeper in self.pools.crew.keepers}

    async def sample(self, version=0, groups=1):
        """The versions of the tokens that these groups were given."""
        request = GroupRequest(id="group", task=add_task(), size=1, version=version)
        done = await asyncio.gather(*(self.runner.run_group(request) for _ in range(groups)))
        segments = (segment for group in done for segment in group.episodes[0].segments)
        return {version for segment in segments for version in segment.versions} - {-1}


def hurry(monkeypatch):
    for module in ("pools.keeper", "judges"):
        monkeypatch.setattr(f"envfarm.cluster.{module}.REPORT_SECONDS", 0.01)
    monkeypatch.setattr("envfarm.cluster.pools.keeper.backoff", lambda _: 0.01)
    # In one process, it would hear its own echo.
    for module in ("pools.actor", "judges"):
        monkeypatch.setattr(f"envfarm.cluster.{module}.LogTap", lambda: SimpleNamespace(take=list))
