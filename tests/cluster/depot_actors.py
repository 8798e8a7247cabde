"""What runs on the nodes in sealed/test_depot.py."""

import asyncio
import os
import sys
from unittest.mock import patch

from envfarm.config import FarmConfig
from envfarm.farm.architecture import Architecture
from envfarm.paths import home
from envfarm.policy.oracle import OraclePolicy
from support import run_group

TRAINER = """
import sys
from envfarm_trainer.store import Item, Store

store = Store(sys.argv[1], waits=[1, 1])
store.check()
for version in (1, 2):
    with store.writing(Item(version, True)) as file:
        file.write(bytes(range(256)) * 80_000)
store.remove(before=2)
"""


class Visitor:
    def __init__(self, address):
        self.address = address

    async def look(self, shipment, command, cpu=None):
        """The command's output in a clone of the task's snapshot, with its agent."""
        task = await self.address.receive(shipment)
        identity = (lambda _: [cpu]) if cpu else Architecture.cpu_identity
        with patch.object(Architecture, "cpu_identity", identity):
            async with await self.address.open_farm(FarmConfig()) as farm:
                snapshot = await farm.snapshot(task)
                if task.agent:
                    snapshot = await farm.with_agent(snapshot, task.agent.image)
                async with farm.restore(snapshot) as vm:
                    return (await vm.exec(command, timeout=120)).stdout.decode()

    async def solve(self, shipment):
        task = await self.address.receive(shipment)
        async with await self.address.open_farm(FarmConfig()) as farm:
            group = await run_group(farm, task, OraclePolicy("", None), errors={"retries": 0})
        return group.episodes[0]

    async def parts(self, shipment):
        """Where its farm finds the disk and the kernel."""
        task = await self.address.receive(shipment)
        async with await self.address.open_farm(FarmConfig()) as farm:
            spec = (await farm.snapshot(task)).saved.spec
        return spec.image.disk, spec.runtime.kernel.parent

    async def check(self):
        await self.address.check()

    async def fetch(self, parcel):
        folder = await self.address.fetch_folder(parcel)
        return folder, (folder / "weights").read_bytes()

    async def save(self, name):
        (folder := home() / f"checkpoint-{name}").mkdir(parents=True)
        (folder / name).write_text(name)
        return await self.address.send_back(folder)

    async def publish(self, url):
        child = await asyncio.create_subprocess_exec(
            sys.executable, "-c", TRAINER, await self.address.reach(url)
        )
        return await child.wait()

    async def follow(self, url):
        from envfarm_trainer.store import Store

        def read(store):
            (item,) = store.items()
            assert store.stamp(item) == store.stamp(item)
            with store.reading(item) as file:
                return item.version, file.read() == bytes(range(256)) * 80_000

        return await asyncio.to_thread(read, Store(await self.address.reach(url), waits=[1]))

    async def variable(self, name):
        return os.environ.get(name)
