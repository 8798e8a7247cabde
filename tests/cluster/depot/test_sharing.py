"""The keeper and many hosts in one process, each host with a cache of its own. No VM boots."""

import asyncio
import secrets
import shutil
from contextvars import ContextVar
from pathlib import Path

import pytest

from envfarm import cache
from envfarm.cluster.depot import bundle, snapshots
from envfarm.cluster.depot.images import Images, Original
from envfarm.cluster.depot.keeper import Keeper, snapshot_name
from envfarm.cluster.depot.receiver import Receiver
from envfarm.cluster.depot.store import Store, StoreFault
from envfarm.errors import FarmError, StartError
from envfarm.farm.images import get_image, shelf
from envfarm.farm.images.debian import Debian
from envfarm.farm.images.image import DISK, seal

HOME = ContextVar("home")


class Site:
    def __init__(self, root, claim_seconds=60, bound=None):
        self.root, self.builds, self.claim_seconds = root, [], claim_seconds
        self.store = Store(str(root / "store"))
        self.keeper = Keeper(self.store.url, root / "controller", claim_seconds, bound)

    async def opened(self):
        await self.keeper.open([])
        return self

    def on(self, host, work):
        async def there():
            HOME.set(self.root / str(host))
            return await work

        return asyncio.create_task(there())

    async def build(self, folder):
        self.builds.append(HOME.get().name)
        await asyncio.sleep(0.01)
        (folder / "memory").write_bytes(secrets.token_bytes(1000))
        (folder / ".build").write_text(secrets.token_hex(16))

    def snapshot(self, host, key="key", build=None):
        is_near = host == "controller"
        route = self.store, self.keeper, self.claim_seconds
        shared = snapshots.SharedSnapshots(*route, shares_cache=is_near, uploads=not is_near)
        return self.on(host, memory_of(shared.get(key, build or self.build)))

    def image(self, host, record):
        receiver = Receiver((self.store, self.keeper))
        receiver.learn("/on/the/controller.toml", record)
        return self.on(host, get_image("/on/the/controller.toml"))

    def spoil(self):
        for part in Path(self.store.url).rglob("*.zst"):
            part.write_bytes(b"rot")


async def memory_of(entry):
    return ((await entry).path / "memory").read_bytes()


@pytest.fixture
async def site(tmp_path, monkeypatch):
    async def build_image(_, folder):
        site.builds.append(HOME.get().name)
        (folder / DISK).write_bytes(secrets.token_bytes(1000))
        await seal(folder, {})

    monkeypatch.setattr(cache, "home", HOME.get)
    monkeypatch.setattr(shelf, "given", {})
    monkeypatch.setattr("envfarm.cluster.depot.store.WAITS", (0.001,))
    monkeypatch.setattr(Debian, "_build", build_image)
    site = await Site(tmp_path).opened()
    return site


async def test_of_many_hosts_one_builds_and_another_type_builds_its_own(site):
    assert len(set(await asyncio.gather(*map(site.snapshot, range(12))))) == len(site.builds) == 1
    await site.snapshot("other", key="of another host type")
    assert site.builds[1:] == ["other"]


async def test_the_controllers_cache_is_uploaded_only_once_another_host_asks(site):
    own = await site.snapshot("controller")
    assert not Path(site.store.url).exists()
    assert await site.snapshot("far") == own and site.builds == ["controller"]


async def test_a_host_with_an_older_build_takes_the_stores(site):
    older = await site.on("old", memory_of(cache.entry("snapshots", "key", site.build)))
    assert await site.snapshot("new") == await site.snapshot("old") != older
    assert site.builds == ["old", "new"]


async def test_a_dead_builders_claim_runs_out_and_a_live_ones_does_not(site, tmp_path):
    site = await Site(tmp_path, claim_seconds=0.1).opened()
    assert await site.keeper.seek(snapshot_name("key"), "key", "dead", False, ()) is None
    await site.snapshot("heir")
    assert site.builds == ["heir"]

    site.keeper._claim_seconds, renewals = 60, asyncio.Queue()
    renew = site.keeper.renew

    async def noting(name, holder):
        await renew(name, holder)
        renewals.put_nowait(site.keeper._claims[name].until)

    async def slow(folder):
        assert await renewals.get() < await renewals.get()
        await site.build(folder)

    site.keeper.renew = noting
    await site.snapshot("slow", "other key", slow)


async def test_a_cancelled_builder_hands_on_its_claim(site):
    began = asyncio.Event()

    async def stall(folder):
        began.set()
        await asyncio.Event().wait()

    first = site.snapshot("first", build=stall)
    await began.wait()
    rest = asyncio.gather(*map(site.snapshot, range(3)))
    first.cancel()
    assert len(set(await asyncio.wait_for(rest, 30))) == len(site.builds) == 1


async def test_after_a_failed_set_up_hosts_do_not_wait_for_each_other(site):
    together = asyncio.Barrier(3)

    async def fail(folder):
        site.builds.append(folder)
        if len(site.builds) > 1:
            await together.wait()
        raise StartError("set-up failed")

    tries = asyncio.gather(
        *(site.snapshot(n, build=fail) for n in range(4)), return_exceptions=True
    )
    assert [type(error) for error in await asyncio.wait_for(tries, 30)] == [StartError] * 4


async def test_a_damaged_snapshot_is_built_once_more_and_replaced(site):
    first = await site.snapshot("first")
    site.spoil()
    (second,) = set(await asyncio.gather(*map(site.snapshot, range(4))))
    assert second != first and len(site.builds) == 2


async def test_with_the_store_down_each_host_builds_and_none_queues(site, monkeypatch):
    calls = []

    async def down(name):
        calls.append(name)
        await asyncio.sleep(0.01)
        raise StoreFault("down")

    monkeypatch.setattr(site.keeper._store, "get", down)
    await asyncio.gather(*map(site.snapshot, range(4)))
    assert (len(site.builds), len(calls)) == (4, 1)


async def test_the_default_store_keeps_within_its_bound(site, tmp_path):
    site = await Site(tmp_path, bound=2500).opened()
    for host, key in enumerate("abac"):
        await site.snapshot(host, key)
    kept = [key for key in "abc" if await bundle.look_up(site.store, snapshot_name(key))]
    assert kept == ["a", "c"] and len(list(Path(site.store.url).rglob("*.zst"))) == 2


async def test_an_image_is_built_once_and_arrives_by_its_hash(site):
    images = Images(None)
    held, *rest = await asyncio.gather(
        *(site.on("controller", images.hold("python")) for _ in "123")
    )
    assert rest == [held, held] and site.builds == ["controller"]
    assert (await site.image("controller", held.record)).disk == held.image.disk
    assert not Path(site.store.url).exists()

    own = await site.on("far", get_image("python"))
    image = await site.image("far", held.record)
    assert image.disk.read_bytes() == held.image.disk.read_bytes() != own.disk.read_bytes()
    assert (image.digest, image.warm) == (held.image.digest, held.image.warm)


async def test_another_controller_finds_the_image_in_a_lasting_store(site):
    async def hold(controller):
        return await site.on(controller, Images((site.store, site.keeper)).hold("python"))

    first, second = await hold("controller"), await hold("second")
    assert first.record == second.record and site.builds == ["controller"]


@pytest.mark.parametrize("harm", ["rot", "swap"])
async def test_a_damaged_image_is_uploaded_again(site, tmp_path, harm):
    held = await site.on("controller", Images((site.store, site.keeper)).hold("python"))
    if harm == "rot":
        site.spoil()
    else:
        other = shutil.copytree(held.image.entry.path, tmp_path / "other")
        (other / DISK).write_text("another disk, in a bundle that is whole")
        await bundle.upload(site.store, held.record.disk.name, other)
    assert (await site.image("far", held.record)).disk.read_bytes() == held.image.disk.read_bytes()


async def test_an_image_that_is_nowhere_intact_is_a_fault_and_leaves_nothing(site):
    held = await site.on("controller", Images((site.store, site.keeper)).hold("python"))
    site.spoil()
    shutil.rmtree(site.root / "controller")
    with pytest.raises(FarmError, match="intact neither in the store nor"):
        await site.image("far", held.record)
    assert list((site.root / "far/images").iterdir()) == []
    again = await site.on("controller", Images((site.store, site.keeper)).hold("python"))
    assert (await site.image("far", again.record)).digest == again.image.digest


async def test_an_image_that_leaves_the_store_during_a_run_is_built_again(site, monkeypatch):
    await site.on("controller", Images((site.store, site.keeper)).hold("python"))
    shutil.rmtree(site.root / "controller")
    images = Images((site.store, site.keeper))
    assert (await site.on("controller", images.hold("python"))).image is None
    await site.store.remove("images")
    monkeypatch.setattr("envfarm.cluster.depot.images._TRUSTED_SECONDS", 0)
    again = await site.on("controller", images.hold("python"))
    assert (await site.image("far", again.record)).digest == again.image.digest


async def test_a_failed_build_fails_on_the_host_until_one_succeeds(site):
    receiver = Receiver(None)
    receiver.learn("python", "mmdebstrap failed")
    with pytest.raises(FarmError, match="mmdebstrap failed"):
        await get_image("python")
    shelf.given.clear()
    held = await site.on("controller", Images(None).hold("python"))
    for record in ("mmdebstrap failed", held.record, "a late word of that failure"):
        receiver.learn("python", record)
    assert (await site.on("controller", get_image("python"))).digest == held.image.digest


def test_a_record_cannot_name_a_place_outside_the_cache():
    with pytest.raises(ValueError, match="place"):
        Original(place="images/../../etc", digest="0" * 64)
