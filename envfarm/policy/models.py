"""The models that a run's config names. All tasks share one client for each."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import asdict, dataclass
from inspect import signature
from typing import Any, Self

from envfarm.config import ModelConfig
from envfarm.errors import InputError, ModelError
from envfarm.inputs import encodable
from envfarm.policy.chat import ChatModel, Completion, PromptTooLong, Provider
from envfarm.policy.loading import load_model

_log = logging.getLogger(__name__)


class Models:
    """Making one checks the settings. Entering it loads the models."""

    def __init__(self, configs: Mapping[str, ModelConfig]) -> None:
        self._providers = {name: load_model(f"models.{name}", c) for name, c in configs.items()}
        self._named = {name: _Named(name, provider) for name, provider in self._providers.items()}
        self._stack = AsyncExitStack()

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            for name, provider in self._providers.items():
                stack.push_async_callback(provider.close)
                try:
                    await provider.open()
                except InputError as error:
                    raise InputError(f"models.{name}: {error}") from None
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    def __contains__(self, name: str) -> bool:
        return name in self._providers

    def get(self, name: str) -> ChatModel:
        if name not in self._providers:
            raise InputError(
                f"needs a model named '{name}';"
                f" pass --set models.{name}.spec=openai:MODEL, or hf:NAME_OR_DIR"
            )
        return self._named[name]

    def usage(self) -> dict[str, dict[str, int]]:
        return {name: asdict(provider.usage) for name, provider in self._providers.items()}


@dataclass
class _Named:
    """A model whose failures say which one it is, and which its users cannot close."""

    _name: str
    _provider: Provider
    _has_warned: bool = False

    async def complete(self, messages: Sequence[Mapping[str, str]], **options: Any) -> Completion:
        sent = [{**message, "content": encodable(message["content"])} for message in messages]
        if "prediction" not in signature(self._provider.complete).parameters:
            options.pop("prediction", None)  # It is only for speed, so a plugin need not take it.
        try:
            return await self._provider.complete(sent, **options)
        except ModelError as error:
            error.args = (f"model '{self._name}': {error}",)
            if isinstance(error, PromptTooLong):
                self._warn_once(error)
            raise

    def _warn_once(self, error: PromptTooLong) -> None:
        if not self._has_warned:
            self._has_warned = True
            _log.warning(
                "%s; work that does not fit is cut or refused, which can cost it reward."
                " If honest work is this long, give the model a larger context or lower"
                " models.%s.max_tokens",
                error,
                self._name,
            )
