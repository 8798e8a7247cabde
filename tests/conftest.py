import pytest
from hypothesis import settings

from envfarm import Farm
from support import vmms

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
async def farm():
    async with Farm() as farm:
        await farm.snapshot("python")
        yield farm


@pytest.fixture(scope="session")
async def snapshot(farm):
    return await farm.snapshot("python")


@pytest.fixture
async def vm(farm, snapshot):
    async with farm.restore(snapshot) as vm:
        yield vm


@pytest.fixture(autouse=True)
def no_vm_is_left():
    yield
    assert vmms() == []
