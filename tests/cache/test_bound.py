import asyncio
import os
import subprocess

import pytest

from cache_support import MIB, fill, holder, listing, never, python, store
from envfarm import InputError, cache


async def test_the_least_recently_used_entries_go(room_for):
    room_for(3.5)
    await store("a", "b", "c", "a")
    assert await cache.peek("things", "b")
    await store("d")
    assert listing() == ["a", "c", "d"]
    await store("e", kind="others")
    assert listing() == ["a", "d"]


async def test_an_entry_is_in_use_until_its_lease_ends(room_for):
    room_for(2.5)
    held = await cache.entry("things", "a", fill)
    await store("b")
    del held
    await store("c")
    assert listing() == ["a", "c"]


async def test_an_entry_stays_until_its_last_lease_ends(room_for):
    room_for(1.5)
    leases = [await cache.entry("things", "a", fill) for _ in range(2)]
    leases.pop()
    await store("b", "c")
    assert listing() == ["a", "c"]
    leases.pop()
    await store("d")
    assert listing() == ["d"]


async def test_another_process_holds_an_entry_until_it_is_killed(room_for):
    room_for(1.5)
    with holder("a"):
        await store("b", "c")
        assert listing() == ["a", "c"]
    await store("d")
    assert listing() == ["d"]


async def test_leases_outrank_the_bound_with_one_warning(room_for, caplog):
    room_for(1.5)
    held = [await cache.entry("things", name, fill) for name in "abc"]
    assert all(entry.is_intact() for entry in held)
    assert ["ENVFARM_CACHE_GIB" in message for message in caplog.messages] == [True]


async def test_holes_take_no_room(room_for):
    async def sparse(folder):
        await fill(folder)
        os.truncate(folder / "data", 1 << 40)

    room_for(2.5)
    await store("a", "b", build=sparse)
    assert listing() == ["a", "b"]


async def test_a_shared_file_counts_once_and_until_its_last_entry_goes(room_for):
    async def link(folder):
        (folder / "data").hardlink_to((await cache.entry("things", "a", fill)).path / "data")

    room_for(1.5)
    await store("b", "c", build=link)
    assert listing() == ["a", "b", "c"]
    await store("d")
    assert listing() == ["d"]


def test_a_tree_with_links_and_closed_folders_is_counted_and_evicted(room_for, tmp_path):
    (tmp_path / "outside").mkdir(mode=0o755)
    (tmp_path / "outside/big").write_bytes(b"x" * 2 * MIB)
    code = f"""
async def unpack(folder):
    (folder / "closed/inner").mkdir(parents=True)
    for number in range(250):
        (folder / f"closed/inner/{{number}}").write_bytes(b"x" * 4096)
    (folder / "outside").symlink_to({str(tmp_path / "outside")!r})
    (folder / "dangling").symlink_to("nowhere")
    os.mkfifo(folder / "pipe")
    (folder / "secret").touch(mode=0)
    for name in ("closed/inner", "closed"):
        (folder / name).chmod(0)

for name, build in [("tree", unpack), ("tree", None), ("a", fill), ("b", fill)]:
    asyncio.run(cache.entry("things", name, build))
    print(*sorted(os.listdir(home() / "things")))
    if name == "tree":
        assert (home() / "things/tree/closed").stat().st_mode & 0o777 == 0
"""
    room_for(2.5)
    # Root can read anything, unless it gives that up.
    drop = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] * (os.getuid() == 0)
    result = subprocess.run(python(code, *drop), capture_output=True, text=True)
    assert result.stdout.splitlines() == ["tree", "tree", "a tree", "a b"], result.stderr
    assert (tmp_path / "outside/big").exists()


async def test_processes_that_evict_each_other_never_lose_what_they_hold(room_for):
    code = """
import random
async def main():
    wait()
    for _ in range(60):
        held = await cache.entry("things", random.choice("abcde"), fill)
        await asyncio.sleep(0.002)
        assert held.is_intact() and (held.path / "data").stat().st_size == 1 << 20
asyncio.run(main())
"""
    room_for(1.5)
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    processes = [await asyncio.create_subprocess_exec(*python(code), **pipes) for _ in range(3)]
    for process in processes:
        await process.stdout.readline()
    outputs = await asyncio.gather(*(process.communicate(b"go") for process in processes))
    assert [process.returncode for process in processes] == [0, 0, 0], outputs
    assert not any(b"damaged" in errors for _, errors in outputs)
    await store("last")
    assert listing() == ["last"]


@pytest.mark.parametrize("value", ["lots", "20G", "0", "-1", "nan", "inf"])
async def test_a_bad_bound_is_refused_before_any_build(monkeypatch, value):
    monkeypatch.setenv("ENVFARM_CACHE_GIB", value)
    with pytest.raises(InputError, match=f"ENVFARM_CACHE_GIB.*{value}"):
        await cache.entry("things", "a", never)
