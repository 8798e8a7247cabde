"""Harbor's task.toml, to schema 1.4."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from envfarm.formats.foreign.keys import Cpus, Reference, Seconds, Size, UserOrId, lacking
from envfarm.inputs import Strict, matching
from envfarm.network_rules import EVERYWHERE, AllowList
from envfarm.task import ShellCommand, Workdir

_FROM_THE_HOST = re.compile(r"\$\{[^}:]+(:-.*)?\}")


def _as_literal(value: str) -> str:
    if _FROM_THE_HOST.fullmatch(value):
        problem = f"envfarm does not pass the host's variables to a guest (got {value[:80]!r})"
        raise ValueError(f"{problem}; write the value")
    return value


def _as_linux(system: str) -> str:
    if system.lower() != "linux":
        raise ValueError(f"envfarm does not support {system[:80]!r} guests, only Linux")
    return system


def _as_main(service: str) -> str:
    if service.strip() != "main":
        raise ValueError(f"envfarm does not support sidecar services (got {service[:80]!r})")
    return service


_Variables = dict[str, Annotated[str, AfterValidator(_as_literal)]]
_Main = Annotated[str, AfterValidator(_as_main)]
_Version = Annotated[str, BeforeValidator(str), matching(r"1(\.\d+)*", "a version 1 of the schema")]
_Pause = Annotated[float, Field(ge=0, le=86400)]


class _Networked(Strict):
    network_mode: Literal["no-network", "public", "allowlist"] | None = None
    allowed_hosts: AllowList = Field(default_factory=list)

    @model_validator(mode="after")
    def _lists_hosts_only_in_an_allowlist(self) -> Self:
        if self.allowed_hosts and self.network_mode != "allowlist":
            raise ValueError('allowed_hosts needs network_mode = "allowlist"')
        return self

    def rules(self, otherwise: list[str]) -> list[str]:
        if self.network_mode is None:
            return otherwise
        return [EVERYWHERE] if self.network_mode == "public" else self.allowed_hosts


class Healthcheck(Strict):
    command: ShellCommand
    interval_sec: _Pause = 5
    timeout_sec: Seconds = 30
    start_period_sec: _Pause = 0
    start_interval_sec: _Pause = 5
    retries: int = Field(default=3, ge=0, le=100_000)

    @property
    def patience(self) -> float:
        """The longest that Harbor would wait."""
        tries = max(self.retries, 1) * (self.interval_sec + self.timeout_sec)
        return min(self.start_period_sec + self.start_interval_sec + tries, 86400)


class Environment(_Networked):
    docker_image: Reference | None = None
    build_timeout_sec: Seconds = 600
    os: Annotated[str, AfterValidator(_as_linux)] = "linux"
    cpus: Cpus | None = None
    memory_mb: Annotated[int, Field(gt=0, le=1 << 18)] | None = None
    storage_mb: Annotated[int, Field(gt=0, le=1 << 20)] | None = None
    memory: Size | None = None
    storage: Size | None = None
    env: _Variables = Field(default_factory=dict)
    workdir: Workdir | None = None
    healthcheck: Healthcheck | None = None
    allow_internet: bool | None = None
    gpus: Annotated[int, lacking("GPUs")] = 0
    gpu_types: Annotated[Any, lacking("GPUs")] = None
    tpu: Annotated[Any, lacking("TPUs")] = None
    mcp_servers: Annotated[Any, lacking("MCP servers")] = None
    skills_dir: Annotated[Any, lacking("agent skills")] = None

    @model_validator(mode="after")
    def _sizes_agree(self) -> Self:
        for key in ("memory", "storage"):
            if len({getattr(self, key), getattr(self, f"{key}_mb")} - {None}) > 1:
                raise ValueError(f"{key} and {key}_mb disagree")
        return self

    @property
    def baseline(self) -> list[str]:
        """Harbor's default is the whole internet. Here a task gets it only by asking."""
        return self.rules([EVERYWHERE] if self.allow_internet else [])


class _Agent(_Networked):
    timeout_sec: Seconds | None = None
    user: UserOrId | None = None


class _Collect(Strict):
    command: ShellCommand
    service: _Main = "main"
    timeout_sec: Seconds = 60
    user: UserOrId | None = None


class _Verifier(_Networked):
    timeout_sec: Seconds = 600
    env: _Variables = Field(default_factory=dict)
    user: UserOrId | None = None
    environment_mode: Literal["shared", "separate"] | None = None
    environment: Environment | None = None
    collect: list[_Collect] = Field(default_factory=list)

    @model_validator(mode="after")
    def _has_one_mode(self) -> Self:
        if self.environment and self.environment_mode == "shared":
            raise ValueError('a "shared" verifier cannot have its own environment')
        return self

    @property
    def is_separate(self) -> bool:
        return self.environment is not None or self.environment_mode == "separate"


class _Artifact(Strict):
    source: Annotated[str, Field(min_length=1)]
    destination: str | None = None
    """Where Harbor stores its copy on the host. A verifier finds it at `source`."""
    exclude: list[str] = Field(default_factory=list)
    service: _Main = "main"

    @model_validator(mode="before")
    @classmethod
    def _from_a_path(cls, value: Any) -> Any:
        return {"source": value} if isinstance(value, str) else value


class _Package(Strict):
    name: str = ""
    version: str = ""
    description: str = ""
    authors: list[Any] = Field(default_factory=list)
    keywords: list[str] = Field(default_factory=list)


class _Solution(Strict):
    env: _Variables = Field(default_factory=dict)


class HarborConfig(Strict):
    schema_version: _Version = "1"
    version: _Version = "1"
    source: str = ""
    task: _Package = _Package()
    metadata: dict[str, Any] = Field(default_factory=dict)
    steps: Annotated[Any, lacking("multi-step tasks")] = None
    multi_step_reward_strategy: Annotated[Any, lacking("multi-step tasks")] = None
    environment: Environment = Environment()
    agent: _Agent = _Agent()
    verifier: _Verifier = _Verifier()
    solution: _Solution = _Solution()
    artifacts: list[_Artifact] = Field(default_factory=list)
