"""Helpers for the tests of the cache."""

import asyncio
import os
import subprocess
import sys
from contextlib import contextmanager

from envfarm import cache
from envfarm.paths import home

MIB = 1 << 20
PRELUDE = """
import asyncio, os, sys
from envfarm import FarmError, cache, scratch
from envfarm.paths import home

def wait():
    print("ready", flush=True)
    sys.stdin.read()

async def fill(folder):
    (folder / "data").write_bytes(b"x" * (1 << 20))
"""


async def fill(folder):
    (folder / "data").write_bytes(b"x" * MIB)


async def never(folder):
    raise AssertionError("built again")


async def store(*names, kind="things", build=fill):
    """Uses each entry in turn, and keeps no lease."""
    for name in names:
        await cache.entry(kind, name, build)
        # The loop holds a task's last result until its next turn.
        await asyncio.sleep(0.01)


def listing(kind="things"):
    return sorted(os.listdir(home() / kind))


def python(code, *wrapper):
    return [*wrapper, sys.executable, "-c", PRELUDE + code]


@contextmanager
def other_process(code):
    """Runs the code up to its `wait()`. Leaving the block kills it."""
    with subprocess.Popen(python(code), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline() == b"ready\n"
            yield process
        finally:
            process.kill()


def holder(name, kind="things"):
    return other_process(f"held = asyncio.run(cache.entry({kind!r}, {name!r}, fill)); wait()")


def builder(name):
    code = "async def build(folder): (folder / 'half').write_bytes(b'x' * 9999); wait()\n"
    return other_process(f"{code}asyncio.run(cache.entry('things', {name!r}, build))")
