import signal

import pytest
from hypothesis import settings

from envfarm import Farm
from leaks import nothing_leaks, vmms

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# A shell's background job ignores SIGINT, and so would each command that a test interrupts.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption(
        "--backend",
        action="append",
        help="Run tests/conformance on this backend, which must work. By default, all that do.",
    )


@pytest.fixture(scope="session")
async def farm():
    async with Farm() as farm:
        await farm.snapshot("python")
        yield farm


@pytest.fixture(scope="session")
async def sandboxes():
    """A farm on the process backend, for wide tests of what does not depend on a VM."""
    async with Farm("process") as farm:
        await farm.snapshot("python")
        yield farm


@pytest.fixture
async def snapshot(farm):
    return await farm.snapshot("python")


@pytest.fixture
async def vm(farm, snapshot):
    async with farm.restore(snapshot) as vm:
        yield vm


@pytest.fixture(autouse=True)
async def no_leaks(request):
    if request.node.get_closest_marker("vm"):
        async with nothing_leaks():
            yield
    else:
        yield
        assert vmms() == []
