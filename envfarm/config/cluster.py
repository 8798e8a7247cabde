"""The Ray cluster that a run is spread over."""

from typing import Annotated, Self

from pydantic import Field, field_validator, model_validator

from envfarm.config.base import Name, Table
from envfarm.config.weights import WeightsConfig
from envfarm.inputs import matching

Resources = Annotated[dict[Name, Annotated[float, Field(gt=0, le=1e9)]], Field(max_length=64)]
_Address = Annotated[
    str, matching(r"local|([\w.-]{1,253}|\[[0-9A-Fa-f:]+\]):[0-9]{1,5}", "HOST:PORT, or local")
]
_LEAST_AMOUNT = 0.0001
_LAST_PORT = 65535


class PoolConfig(Table):
    """One `[[cluster.pools]]` table: `count` copies of the policy, each with these resources."""

    name: Annotated[str, matching(r"\w[\w.-]{0,63}", "up to 64 letters, digits, _, . and -")]
    count: int = Field(default=1, ge=1, le=10_000)
    resources: Resources = Field(default_factory=dict)
    policy: Name | None = None

    @field_validator("resources")
    @classmethod
    def _ray_can_reserve(cls, resources: dict[str, float]) -> dict[str, float]:
        for name, amount in resources.items():
            if amount < _LEAST_AMOUNT:
                raise ValueError(f"{name} is {amount:g}, but Ray takes at least {_LEAST_AMOUNT}")
        if (gpus := resources.get("GPU", 0)) > 1 and gpus % 1:
            raise ValueError(f"GPU is {gpus:g}, but Ray takes a part of one, or a whole number")
        return resources


class ClusterConfig(Table):
    """`[cluster]`. It is copied into `run.json`, so it holds no secret."""

    address: _Address
    store: Name | None = None
    hosts: Resources = Field(default_factory=dict)
    lease_seconds: float = Field(default=60.0, ge=5, le=86400)
    outage_seconds: float = Field(default=600.0, ge=0, le=86400)
    pools: list[PoolConfig] = Field(default_factory=list, max_length=256)
    trainer: Resources = Field(default_factory=dict)

    @field_validator("address")
    @classmethod
    def _names_a_port(cls, address: str) -> str:
        if (port := address.rpartition(":")[2]).isdigit() and not 0 < int(port) <= _LAST_PORT:
            raise ValueError(f"the port should be from 1 to {_LAST_PORT} (got {port})")
        return address

    @field_validator("store")
    @classmethod
    def _holds_no_secret(cls, store: str | None) -> str | None:
        return WeightsConfig.holds_no_secret(store)

    @model_validator(mode="after")
    def _pools_have_distinct_names(self) -> Self:
        if len({pool.name for pool in self.pools}) < len(self.pools):
            raise ValueError("pools: two have the same name")
        return self
