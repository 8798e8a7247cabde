"""What every backend must do. The marks `needs` and `lacks` choose backends by capability."""

import pytest

from envfarm import plugins
from envfarm.farm.backends.protocol import Capability
from support import farm_on


def pytest_generate_tests(metafunc):
    names = metafunc.config.getoption("backend") or sorted(plugins.registered("backends"))
    needed, lacked = marked(metafunc, "needs"), marked(metafunc, "lacks")
    fitting = [name for name in names if needed <= capabilities(name) <= set(Capability) - lacked]
    metafunc.parametrize("backend", fitting, indirect=True, scope="session")


def marked(metafunc, name):
    return {Capability[n] for mark in metafunc.definition.iter_markers(name) for n in mark.args}


def capabilities(backend):
    return set(plugins.load("backends", "backend", backend).capabilities)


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
