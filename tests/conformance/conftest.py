"""What every backend must do. A test that needs a capability is marked `needs`."""

import pytest

from envfarm import plugins
from envfarm.farm.backends.protocol import Capability
from support import farm_on


def pytest_generate_tests(metafunc):
    names = metafunc.config.getoption("backend") or sorted(plugins.registered("backends"))
    wanted = [
        Capability[n] for mark in metafunc.definition.iter_markers("needs") for n in mark.args
    ]
    able = [name for name in names if all(c in capabilities(name) for c in wanted)]
    metafunc.parametrize("backend", able, indirect=True, scope="session")


def capabilities(backend):
    return plugins.load("backends", "backend", backend).capabilities


@pytest.fixture(scope="session")
def backend(request):
    return request.param


@pytest.fixture(scope="session")
async def farm(backend, pytestconfig):
    async with farm_on(backend, pytestconfig) as farm:
        yield farm


@pytest.fixture(autouse=True)
def backend_works(farm):
    """For the tests that open a farm of their own."""
