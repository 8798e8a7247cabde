"""The settings of models that are reached through an OpenAI-compatible API."""

import re
from typing import Annotated, ClassVar, Self

from pydantic import Field, JsonValue, field_validator, model_validator

from envfarm.config.base import Count, Device, KeyVariable, Name, Positive, Table

_Concurrency = Annotated[int, Field(ge=1, le=10_000)]
_Timeout = Annotated[float, Field(gt=0, le=86400)]
_Retries = Annotated[int, Field(ge=0, le=100)]
_Price = Annotated[float, Field(ge=0, le=1e9)]


class ServerConfig(Table):
    """How a server is reached.

    A config is copied into `run.json`, so it holds no secret, and its faults quote no value.
    """

    _OWN_KEYS: ClassVar[set[str]] = {"model", "messages", "stream", "n"}

    base_url: Name | None = None
    api_key_env: KeyVariable | None = None
    concurrency: _Concurrency | None = None
    requests_per_minute: Count | None = None
    tokens_per_minute: Count | None = None
    timeout: _Timeout = 300.0
    retries: _Retries = 4
    extra_body: dict[str, JsonValue] = Field(default_factory=dict)

    @field_validator("base_url")
    @classmethod
    def _has_no_credentials(cls, url: str | None) -> str | None:
        if url and re.search("[@?#]", url):
            raise ValueError(
                "is stored with the run, so it cannot have credentials or a query;"
                " use api_key_env, or put the URL in OPENAI_BASE_URL"
            )
        return url

    @field_validator("extra_body")
    @classmethod
    def _keeps_the_protocol(cls, body: dict[str, JsonValue]) -> dict[str, JsonValue]:
        if taken := sorted(body.keys() & cls._OWN_KEYS):
            raise ValueError(f"cannot set '{taken[0]}'")
        return body


class ModelConfig(ServerConfig):
    """A model that graders ask by name, such as `judge`."""

    spec: Name
    concurrency: _Concurrency = 8
    max_tokens: Count | None = None
    send_schema: bool = True
    send_prediction: bool = False
    device: Device = "auto"
    threads: Count | None = None


class ApiConfig(ServerConfig):
    """`[sampling.api]`, for the `openai:` policy. Prices are for a million tokens."""

    _OWN_KEYS = ServerConfig._OWN_KEYS | {"tools", "max_tokens", "max_completion_tokens"}

    timeout: _Timeout = 900.0
    retries: _Retries = 6
    prompt_price: _Price | None = None
    cached_price: _Price | None = None
    completion_price: _Price | None = None
    budget_cost: Positive | None = None
    budget_tokens: Annotated[int, Field(ge=1, le=10**15)] | None = None

    @model_validator(mode="after")
    def _has_its_prices(self) -> Self:
        prices = (self.prompt_price, self.completion_price)
        if None in prices and {*prices, self.cached_price, self.budget_cost} != {None}:
            raise ValueError("a cost needs both prompt_price and completion_price")
        return self
