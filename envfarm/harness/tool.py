"""The tool interface: a pydantic model whose fields are the arguments of a call."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

from envfarm.farm.vm import VM
from envfarm.inputs import Strict
from envfarm.policy.chat import ChatModel
from envfarm.policy.models import Models

MAX_OUTPUT_CHARS = 16_000


class ToolError(Exception):
    """A call that could not be carried out. The message goes back to the model."""


@dataclass(frozen=True)
class ToolContext:
    vm: VM
    seconds_left: float
    models: Models | None = None

    def model(self, name: str) -> ChatModel | None:
        """The model of this name in the run's config, if it has one."""
        return self.models.get(name) if self.models and name in self.models else None


class Tool(Strict):
    """The docstring and the fields' descriptions are what the model reads."""

    name: ClassVar[str]

    @abstractmethod
    async def run(self, context: ToolContext) -> str: ...

    @classmethod
    def function_schema(cls) -> dict[str, Any]:
        parameters = cls.model_json_schema()
        for part in (parameters, *parameters["properties"].values()):
            part.pop("title", None)
        description = " ".join(parameters.pop("description").split())
        function = {"name": cls.name, "description": description, "parameters": parameters}
        return {"type": "function", "function": function}
