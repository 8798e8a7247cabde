import pytest

from envfarm import Env


@pytest.fixture
async def env(sandboxes):
    async with Env({"farm": {"backend": "process"}}) as env:
        yield env
