"""The tool interface: a pydantic model whose fields are the arguments of a call."""

from abc import abstractmethod
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, ClassVar

from envfarm.farm.vm import VM
from envfarm.inputs import Strict, encodable
from envfarm.policy.chat import ChatModel
from envfarm.policy.models import Models
from envfarm.task import Task

MAX_OUTPUT_CHARS = 16_000


class ToolError(Exception):
    """A call that could not be carried out. The message goes back to the model."""


@dataclass(frozen=True)
class ToolContext:
    vm: VM
    seconds_left: float
    models: Models | None = None
    task: Task | None = None
    tools: Collection[str] = ()
    """The names of the episode's tools."""

    def model(self, name: str) -> ChatModel | None:
        """The model of this name in the run's config, if it has one."""
        return self.models.get(name) if self.models and name in self.models else None


class Tool(Strict):
    """The docstring and the fields' descriptions are what the model reads."""

    name: ClassVar[str]
    max_seconds: ClassVar[float] = 300
    """For a plugin's own code in one call. Time in calls to the VM does not count."""

    @abstractmethod
    async def run(self, context: ToolContext) -> str: ...

    @classmethod
    def function_schema(cls) -> dict[str, Any]:
        parameters = cls.model_json_schema()
        for part in (parameters, *parameters["properties"].values()):
            part.pop("title", None)
        # Small models copy this into their calls as an argument. An unknown one is refused anyway.
        if parameters.get("additionalProperties") is False:
            del parameters["additionalProperties"]
        description = " ".join(parameters.pop("description").split())
        function = {"name": cls.name, "description": description, "parameters": parameters}
        return {"type": "function", "function": function}


def shown(output: bytes) -> str:
    """The guest cuts long output itself. This second cut is for one that lies."""
    return output[: 2 * MAX_OUTPUT_CHARS].decode(errors="replace")


def with_note(output: str, note: str) -> str:
    separator = "\n" if output and not output.endswith("\n") else ""
    return f"{output}{separator}[{note}]"


def capped(text: str, chars: int = MAX_OUTPUT_CHARS) -> str:
    """Both ends of a long text, in a form that can be stored."""
    if len(text) > chars:
        cut = f"\n[... {len(text) - chars} characters cut ...]\n"
        text = text[: chars // 2] + cut + text[chars // 2 - chars :]
    return encodable(text)
