"""Functions that a test runs inside a pool's actor, to break its store or to look at its model."""

import os
import time

from envfarm.cluster.calls import call
from envfarm.cluster.depot.ray_files import RayFiles


async def inside(keeper, function, *args):
    return await call(keeper.pool.actor.__ray_call__.remote(function, *args))


def watch(actor):
    """Notes each file that it reads from the store, and the version that each rollout meets."""
    actor.read, actor.met, actor.is_cut_off, actor.delay = [], [], False, 0
    ask, converse = RayFiles.ask, actor.policy.converse

    def ask_the_store(files, operation, path, *arguments):
        if actor.is_cut_off:
            raise ConnectionError("no route to the store")
        if operation == "read":
            actor.read.append(path.rpartition("/")[2])
            time.sleep(actor.delay)
        return ask(files, operation, path, *arguments)

    def note(prompt):
        actor.met.append(actor.policy._sampler.engine._version)
        return converse(prompt)

    RayFiles.ask, actor.policy.converse = ask_the_store, note


def put(actor, name, value):
    setattr(actor, name, value)


def get(actor, name):
    return getattr(actor, name)


def pid(actor):
    return os.getpid()


def weights(actor):
    return bytes_of(actor.policy._sampler.engine._model)


def bytes_of(model):
    return {name: each.detach().numpy().tobytes() for name, each in model.named_parameters()}
