import asyncio

import pytest

from envfarm import FarmError, cache


@pytest.fixture(autouse=True)
def empty_home(tmp_path, monkeypatch):
    monkeypatch.setenv("ENVFARM_HOME", str(tmp_path / "home"))


async def test_an_entry_is_built_once_however_many_ask():
    builds = []

    async def build(folder):
        builds.append(folder)
        await asyncio.sleep(0.1)
        (folder / "data").write_text("whole")

    folders = await asyncio.gather(*(cache.entry("things", "a", build) for _ in range(4)))
    assert len(builds) == 1
    assert {(folder / "data").read_text() for folder in folders} == {"whole"}


async def test_a_failed_build_leaves_nothing_behind():
    async def fail(folder):
        (folder / "half").touch()
        raise OSError(28, "No space left on device")

    async def succeed(folder):
        (folder / "whole").touch()

    with pytest.raises(FarmError, match="No space left"):
        await cache.entry("things", "a", fail)
    assert [path.name for path in (await cache.entry("things", "a", succeed)).iterdir()] == [
        "whole"
    ]
