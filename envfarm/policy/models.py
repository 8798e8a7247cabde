"""The models that a run's config names. All tasks share one client for each."""

from collections.abc import Mapping
from typing import Self

from envfarm.config import ModelConfig
from envfarm.errors import InputError
from envfarm.policy.chat import ChatModel


class Models:
    def __init__(self, configs: Mapping[str, ModelConfig]) -> None:
        self._models: dict[str, ChatModel] = {}

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        pass

    def get(self, name: str) -> ChatModel:
        if name not in self._models:
            raise InputError(f"needs a model named '{name}'; pass --set models.{name}.spec=SPEC")
        return self._models[name]

    def usage(self) -> dict[str, dict[str, int]]:
        return {}
