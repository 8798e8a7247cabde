"""What a call to a host costs the controller: `python -m benchmarks.simulation.ray_call`."""

import asyncio
import time
from typing import Any

from benchmarks.simulation import episodes
from benchmarks.simulation.scenario import Scenario
from envfarm.cluster.calls import call
from envfarm.cluster.lease import Leased
from envfarm.cluster.session import connect
from envfarm.config.cluster import ClusterConfig
from envfarm.controller.group import GroupRequest

CALLS, AT_ONCE = 500, 10
REPORT_BYTES = 2000


class Answerer(Leased):
    async def answer(self, request: GroupRequest | None, size: int) -> bytes:
        return bytes(size)


async def cpu_ms(host: Any, request: GroupRequest | None, size: int) -> float:
    """Of all of this process's threads."""
    began = time.process_time()
    for _ in range(CALLS // AT_ONCE):
        await asyncio.gather(*(call(host.answer.remote(request, size)) for _ in range(AT_ONCE)))
    return 1000 * (time.process_time() - began) / CALLS


async def main() -> None:
    scenario = Scenario()
    request = GroupRequest(id="train-00001-0000", task=episodes.task(0)[1], size=16)
    size = len(episodes.answer(request, 0, scenario.tokens, scenario.packs))
    async with connect(ClusterConfig(address="local")) as session:
        host = session.spawn(Answerer)
        await cpu_ms(host, request, size)
        print(f"a group of {size:,} bytes: {await cpu_ms(host, request, size):.2f} ms of CPU")
        print(f"a report: {await cpu_ms(host, None, REPORT_BYTES):.2f} ms of CPU")


if __name__ == "__main__":
    asyncio.run(main())
