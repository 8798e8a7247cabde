"""The settings of the `vllm:` and `sglang:` policies."""

from typing import Annotated
from urllib.parse import urlsplit

from pydantic import Field

from envfarm.config.base import KeyVariable, Name, Positive, Table

_Seconds = Annotated[float, Field(gt=0, le=86400)]
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


def are_local(urls: list[str]) -> bool:
    return all(urlsplit(url).hostname in _LOOPBACK for url in urls)


class EngineConfig(Table):
    """`[sampling.engine]`. It is copied into `run.json`, so it holds no secret."""

    model: Name | None = None
    folder: Name | None = None
    api_key_env: KeyVariable | None = None
    timeout: _Seconds = 600.0
    health_timeout: _Seconds = 30.0
    outage_seconds: float = Field(default=60.0, ge=0, le=86400)
    retries: int = Field(default=6, ge=0, le=100)
    canary_tokens: int = Field(default=256, ge=8, le=65536)
    canary_tolerance: Positive = 0.15
