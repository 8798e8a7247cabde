import asyncio
import os
import subprocess

import pytest

from cache_support import builder, fill, listing, never, python, store
from envfarm import FarmError, cache
from envfarm.paths import home


async def test_an_entry_is_built_once_however_many_ask():
    builds = []

    async def build(folder):
        builds.append(folder)
        await asyncio.sleep(0.1)
        (folder / "data").write_text("whole")

    entries = await asyncio.gather(*(cache.entry("things", "a", build) for _ in range(8)))
    assert len(builds) == 1
    assert {(entry.path / "data").read_text() for entry in entries} == {"whole"}
    assert sorted(os.listdir(entries[0].path)) == [".envfarm-entry", "data"]
    assert listing() == ["a"]


async def test_many_leases_do_not_cost_a_descriptor_each():
    before = len(os.listdir("/proc/self/fd"))
    entries = [await cache.entry("things", "a", fill) for _ in range(100)]
    assert len(os.listdir("/proc/self/fd")) < before + 10
    assert all(entry.is_intact() for entry in entries)


async def test_a_build_can_link_in_all_of_another_entry():
    async def derive(folder):
        base = await cache.entry("things", "base", fill)
        for file in base.path.iterdir():
            (folder / file.name).hardlink_to(file)
        (folder / "more").touch()

    await store("derived", build=derive)
    await store("base", "derived", build=never)


async def test_a_failed_build_leaves_nothing_behind():
    async def fail(folder):
        (folder / "half").touch()
        raise OSError(28, "No space left on device")

    with pytest.raises(FarmError, match="No space left"):
        await cache.entry("things", "a", fail)
    assert listing() == []


async def test_a_waiter_takes_over_from_a_cancelled_build():
    started = asyncio.Event()

    async def hang(folder):
        started.set()
        await asyncio.Event().wait()

    first = asyncio.create_task(cache.entry("things", "a", hang))
    await started.wait()
    second = asyncio.create_task(cache.entry("things", "a", fill))
    first.cancel()
    await asyncio.wait([first, second])
    assert (second.result().path / "data").exists()
    assert listing() == ["a"]


async def test_a_waiter_takes_over_from_a_killed_builder():
    with builder("a"):
        waiter = asyncio.create_task(cache.entry("things", "a", fill))
        await store("b")
        assert not waiter.done()
    assert sorted(os.listdir((await waiter).path)) == [".envfarm-entry", "data"]
    assert listing() == ["a", "b"]


async def test_any_build_collects_what_a_killed_builder_left():
    with builder("a"):
        await store("b")
        assert list(home().rglob("half"))
    await store("c")
    assert listing() == ["b", "c"]


def test_processes_that_start_together_share_one_build(tmp_path):
    code = f"""
async def build(folder):
    with open({str(tmp_path / "builds")!r}, "a") as builds:
        builds.write("built")
    await asyncio.sleep(0.3)
    (folder / "pid").write_text(str(os.getpid()))
wait()
print((asyncio.run(cache.entry("things", "a", build)).path / "pid").read_text())
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    processes = [subprocess.Popen(python(code), **pipes) for _ in range(3)]
    assert {process.stdout.readline() for process in processes} == {b"ready\n"}
    for process in processes:
        process.stdin.close()
    assert len({int(process.stdout.read()) for process in processes}) == 1
    assert [process.wait() for process in processes] == [0, 0, 0]
    assert (tmp_path / "builds").read_text() == "built"


def test_a_really_full_disk_is_a_farm_error_and_leaves_nothing():
    home().mkdir()
    mount = 'mount -t tmpfs -o size=1m tmpfs "$ENVFARM_HOME" && exec "$@"'
    wrapper = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "-"]
    if subprocess.run([*wrapper, "true"], capture_output=True).returncode:
        pytest.skip("mounting is not allowed")
    # The second size fits exactly, so it is the manifest that does not.
    code = """
for size in (2 << 20, 1 << 20, 1000):
    async def build(folder):
        (folder / "data").write_bytes(b"x" * size)
    try:
        asyncio.run(cache.entry("things", "a", build))
    except FarmError as error:
        print("No space left" in str(error), end=" ")
    print(os.listdir(home() / "things"))
"""
    result = subprocess.run(python(code, *wrapper), capture_output=True, text=True)
    assert result.stdout.splitlines() == ["True []", "True []", "['a']"], result.stderr
