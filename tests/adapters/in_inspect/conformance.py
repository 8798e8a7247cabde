"""Inspect's own suite for sandboxes, unchanged. Each check gets a clone, as a sample does."""

import pytest
from inspect_ai.util._sandbox.registry import registry_find_sandboxenv
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

from envfarm.adapters.inspect import EnvfarmConfig

CONFIGS = {
    "qemu-user": EnvfarmConfig(backend="qemu", user="dev", setup=["useradd --create-home dev"]),
    "qemu-root": EnvfarmConfig(backend="qemu"),
    "process": EnvfarmConfig(backend="process"),
}
ROOT_IGNORES_MODES = (
    "test_read_file_not_allowed",
    "test_write_text_file_without_permissions",
    "test_write_binary_file_without_permissions",
)
NEED_A_SECOND_USER = ("test_exec_as_user", "test_read_file_as_user", "test_write_file_as_user")
# With the words that each must fail with. docs/inspect.md has the same list.
EXCEPTIONS = {
    "qemu-user": {},
    "qemu-root": dict.fromkeys(ROOT_IGNORES_MODES, "no exception was raised"),
    "process": dict.fromkeys(ROOT_IGNORES_MODES, "no exception was raised")
    | dict.fromkeys(NEED_A_SECOND_USER, "Failed to add user"),
}


@pytest.fixture(scope="module", params=CONFIGS)
async def started(request):
    provider, config = registry_find_sandboxenv("envfarm"), CONFIGS[request.param]
    await provider.task_init("checks", config)
    yield provider, config, EXCEPTIONS[request.param]
    await provider.task_cleanup("checks", config, True)


@pytest.fixture
async def sandbox_env(started, request):
    provider, config, exceptions = started
    if words := exceptions.get(request.node.originalname):
        failure = pytest.RaisesExc(AssertionError, match=words)
        request.applymarker(pytest.mark.xfail(raises=failure, strict=True))
    environments = await provider.sample_init("checks", config, {})
    yield environments["default"]
    await provider.sample_cleanup("checks", config, environments, False)
