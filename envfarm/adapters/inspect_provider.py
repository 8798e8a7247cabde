"""Registers the `envfarm` sandbox with Inspect, and follows its tasks' and samples' lives.

Inspect imports this module whenever it starts. So it needs only what every version of Inspect has,
and imports the rest of envfarm when a task first asks for the sandbox.
"""

from typing import TYPE_CHECKING, Any

from inspect_ai.util import SandboxEnvironment, sandboxenv

if TYPE_CHECKING:
    from pydantic import BaseModel

    from envfarm.adapters.inspect.sandbox import VmSandbox
    from envfarm.adapters.inspect.sources import Source

_COMPOSE_FILES = ["compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml"]


@sandboxenv(name="envfarm")
class EnvfarmProvider(SandboxEnvironment):  # type: ignore[misc]
    """It has no `default_concurrency`, since the farm admits VMs by the memory that they use."""

    @classmethod
    def config_files(cls) -> list[str]:
        return ["envfarm.toml", *_COMPOSE_FILES, "Dockerfile"]

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> "BaseModel":
        from envfarm.adapters.inspect import EnvfarmConfig

        return EnvfarmConfig.model_validate(config)

    @classmethod
    async def task_init(cls, task_name: str, config: "Source") -> None:
        from envfarm.adapters.inspect.lifecycle import start_task

        await start_task(config)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: "Source", metadata: dict[str, Any]
    ) -> dict[str, "VmSandbox"]:
        from envfarm.adapters.inspect.lifecycle import start_sample

        return await start_sample(config, metadata)

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: "Source",
        environments: dict[str, "VmSandbox"],
        interrupted: bool,
    ) -> None:
        from envfarm.adapters.inspect.lifecycle import end_sample

        for sandbox in environments.values():
            await end_sample(sandbox, interrupted)

    @classmethod
    async def task_cleanup(cls, task_name: str, config: "Source", cleanup: bool) -> None:
        from envfarm.adapters.inspect.lifecycle import end_task

        await end_task()
