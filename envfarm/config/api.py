"""The settings of models that are reached through an OpenAI-compatible API."""

import re

from pydantic import Field, JsonValue, field_validator

from envfarm.config.base import Count, Device, Name, Table


class ModelConfig(Table):
    """A model that graders ask by name, such as `judge`.

    A config is copied into `run.json`, so it holds no secret, and its faults quote no value.
    """

    spec: Name
    concurrency: int = Field(default=8, ge=1, le=10_000)
    max_tokens: Count | None = None
    base_url: Name | None = None
    api_key_env: Name | None = None
    timeout: float = Field(default=300.0, gt=0, le=86400)
    retries: int = Field(default=4, ge=0, le=100)
    send_schema: bool = True
    extra_body: dict[str, JsonValue] = Field(default_factory=dict)
    device: Device = "auto"
    threads: Count | None = None

    @field_validator("base_url")
    @classmethod
    def _has_no_credentials(cls, url: str | None) -> str | None:
        if url and re.search("[@?#]", url):
            raise ValueError(
                "is stored with the run, so it cannot have credentials or a query;"
                " use api_key_env, or put the URL in OPENAI_BASE_URL"
            )
        return url

    @field_validator("api_key_env")
    @classmethod
    def _is_not_the_key(cls, name: str | None) -> str | None:
        if name and not re.fullmatch("[A-Z_][A-Z0-9_]*", name):
            raise ValueError("should be the name of a variable, in capitals, and not the key")
        return name

    @field_validator("extra_body")
    @classmethod
    def _keeps_the_protocol(cls, body: dict[str, JsonValue]) -> dict[str, JsonValue]:
        if taken := sorted(body.keys() & {"model", "messages", "stream", "n"}):
            raise ValueError(f"cannot set '{taken[0]}'")
        return body


class ApiConfig(Table):
    """`[sampling.api]`, for the `openai:` policy."""
