"""The whole loop as a user would run it: `envfarm serve` with its gate, and `envfarm learn`."""

import asyncio
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from openai import AsyncOpenAI, DefaultAsyncHttpxClient

from benchmarks.measure import ENVFARM
from benchmarks.tab.users import SimulatedUsers
from envfarm.runs.releases import GATES, Stage, standing

CONFIG = Path(__file__).with_name("tab.toml")


@dataclass(frozen=True)
class Outcome:
    before: dict[str, float]
    after: dict[str, float]
    fates: Counter[str]


def midtrain(model: Path, *settings: str) -> None:
    command = [*ENVFARM, "midtrain", str(CONFIG), "--out", str(model), *_flags(*settings)]
    subprocess.run(command, check=True, stdout=sys.stderr)


async def improve(
    model: Path, folder: Path, users: tuple[int, bool], updates: int, cases: int, *settings: str
) -> Outcome:
    """`users` is their seed, and whether their feedback is shuffled."""
    gate = folder / "release"
    places = f"policy=hf:{model}", f"release.dir={gate}", f"realtime.dir={folder / 'answers'}"
    flags = _flags(*places, *settings)
    with _running("serve", flags) as server, _running("learn", flags) as learner:
        assert server.stdout
        if not (url := server.stdout.readline().strip()):
            sys.exit("the server did not start")
        direct = DefaultAsyncHttpxClient(trust_env=False)
        async with AsyncOpenAI(base_url=url, api_key="unused", http_client=direct) as client:
            simulated = SimulatedUsers(client, *users)
            before = await simulated.measure(cases)
            while len(fates := _decided(gate)) < updates:
                if learner.poll() is not None:
                    sys.exit("the learner ended")
                await simulated.work()
            learner.terminate()
            while (await client.models.list()).data[0].id != standing(gate).current:
                await asyncio.sleep(0.1)
            return Outcome(before, await simulated.measure(cases), Counter(fates))


def _decided(gate: Path) -> list[str]:
    return [fate for fate in standing(gate).fates.values() if fate not in (Stage.WAITING, *GATES)]


def _flags(*settings: str) -> list[str]:
    return [f"--set={setting}" for setting in settings]


@contextmanager
def _running(verb: str, flags: list[str]) -> Iterator[subprocess.Popen[str]]:
    command = [*ENVFARM, verb, str(CONFIG), *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.terminate()
