import os
import shutil

import pytest

from cache_support import MIB, fill, holder, listing, never, store
from envfarm import cache
from envfarm.cache import fingerprint
from envfarm.paths import home


def overwrite(path, offset=0):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(b"!")


async def sparse(folder):
    with (folder / "data").open("wb") as file:
        file.seek(MIB + 5)
        file.write(b"island")
        file.truncate(3 * MIB + 7)
    (folder / "link").symlink_to("data")


@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        (os.unlink, "data is missing"),
        (lambda path: os.truncate(path, 10), "data has 10 bytes"),
        (lambda path: overwrite(path, MIB + 6), "data was overwritten"),
        (lambda path: overwrite(path, 3 * MIB), "data was overwritten"),
        (lambda path: (path.unlink(), path.mkdir()), "data was replaced"),
    ],
    ids=["deleted", "truncated", "overwritten", "hole filled", "replaced"],
)
async def test_damage_is_rebuilt_under_a_stale_lease(harm, cause, caplog):
    stale = await cache.entry("things", "a", sparse)
    content = (stale.path / "data").read_bytes()
    harm(stale.path / "data")
    assert not stale.is_intact()
    assert await cache.peek("things", "a") is None
    fresh = await cache.entry("things", "a", sparse)
    assert (fresh.path / "data").read_bytes() == content
    assert (fresh.is_intact(), stale.is_intact()) == (True, False)
    assert [cause in message for message in caplog.messages] == [True]
    assert listing() == ["a"]


@pytest.mark.parametrize("garbage", [None, b"", b'["things/a", [], 0]\n[[1]]\n', b"\xff\n\0\n"])
async def test_a_lost_manifest_is_damage(garbage, caplog):
    stale = await cache.entry("things", "a", fill)
    (stale.path / ".envfarm-entry").unlink()
    if garbage is not None:
        (stale.path / ".envfarm-entry").write_bytes(garbage)
    await store("a")
    assert "manifest" in caplog.text
    assert not stale.is_intact()


async def test_a_lease_in_another_process_does_not_hold_up_a_rebuild():
    with holder("a"):
        (home() / "things/a/data").unlink()
        assert ((await cache.entry("things", "a", fill)).path / "data").exists()


async def test_a_large_tree_is_checked_in_full_when_it_is_asked_for(caplog):
    async def unpack(folder):
        await fill(folder)
        (folder / "tree").mkdir()
        for number in range(150):
            (folder / f"tree/{number}").write_text("text")

    first = await cache.entry("things", "a", unpack)
    overwrite(first.path / "tree/77")
    second = await cache.entry("things", "a", unpack)
    assert "tree/77 was overwritten" in caplog.text
    assert second.is_intact()
    overwrite(second.path / "data")
    assert not second.is_intact()


async def test_links_modes_and_a_touch_are_not_damage(tmp_path):
    entry = await cache.entry("things", "a", fill)
    (tmp_path / "link").hardlink_to(entry.path / "data")
    (tmp_path / "link").chmod(0o400)
    (tmp_path / "link").touch()
    assert entry.is_intact()
    await store("a", build=never)


async def test_a_copy_without_mtimes_or_holes_is_kept_and_read_once(tmp_path, monkeypatch):
    def plain_copy(source, target):
        with open(source, "rb") as old, open(target, "wb") as new:
            new.write(old.read())

    await store("a", build=sparse)
    shutil.copytree(home(), tmp_path / "copy", symlinks=True, copy_function=plain_copy)
    monkeypatch.setenv("ENVFARM_HOME", str(tmp_path / "copy"))
    await store("a", build=never)
    monkeypatch.delattr(fingerprint, "_checksum")
    assert (await cache.entry("things", "a", never)).is_intact()
    assert listing() == ["a"]
