"""The config of `envfarm serve`."""

from contextlib import suppress
from typing import Any, Self
from urllib.parse import urlsplit

from pydantic import Field, field_validator, model_validator

from envfarm.config import RunConfig, Sampling
from envfarm.config.base import Name, Table
from envfarm.config.realtime import RealtimeConfig
from envfarm.config.release import ReleaseConfig
from envfarm.config.weights import WeightsConfig


def engine_ports(policy: str) -> list[int]:
    """Empty unless the spec is of engines. The policy itself refuses a bad URL."""
    kind, _, urls = policy.partition(":")
    ports = []
    for text in urls.split(",") if kind in ("vllm", "sglang") else ():
        with suppress(ValueError):
            if (url := urlsplit(text.strip())).hostname:
                ports.append(url.port or (443 if url.scheme == "https" else 80))
    return ports


class Serve(Table):
    host: Name = "127.0.0.1"
    port: int = Field(default=0, ge=0, le=65535)
    store: Name | None = None
    queue: int = Field(default=256, ge=0, le=100_000)
    busy_requests: int = Field(default=1, ge=1, le=100_000)
    client_seconds: float = Field(default=30.0, gt=0, le=86400)
    drain_seconds: float = Field(default=30.0, ge=0, le=86400)

    @field_validator("store")
    @classmethod
    def _holds_no_secret(cls, store: str | None) -> str | None:
        """Messages name the store."""
        return WeightsConfig.holds_no_secret(store)


class ServeConfig(Table):
    policy: str = ""
    sampling: Sampling = Sampling()
    serve: Serve = Serve()
    release: ReleaseConfig | None = None
    realtime: RealtimeConfig | None = None

    @model_validator(mode="before")
    @classmethod
    def _passes_over_a_runs_keys(cls, data: dict[str, Any]) -> dict[str, Any]:
        others = RunConfig.model_fields.keys() - cls.model_fields.keys()
        return {key: value for key, value in data.items() if key not in others}

    @model_validator(mode="after")
    def _has_a_policy(self) -> Self:
        if not self.policy:
            raise ValueError("policy: required, but missing; pass --policy, such as hf:NAME_OR_DIR")
        return self
