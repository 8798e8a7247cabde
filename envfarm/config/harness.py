"""What the agent is told, and which tools it has."""

from collections.abc import Callable
from typing import Annotated, Self

from pydantic import Field

from envfarm.config.base import Name, Table
from envfarm.inputs import matching

ToolList = Annotated[
    list[Annotated[str, Field(max_length=4096), matching(r"!?[^!\0][^\0]*", "a tool's name")]],
    Field(max_length=128),
]
SystemPrompt = Annotated[str, Field(max_length=1 << 20), matching(r"(?s)\s*\S.*", "some text")]


class AgentProgram(Table):
    """`[agent]`: a program that runs in the VM, in place of the built-in loop and its tools."""

    # Linux passes at most 128 KiB in one argument.
    command: Annotated[str, Field(max_length=30_000), matching(r"\s*[^\s\0][^\0]*", "a command")]
    image: Annotated[str, Field(max_length=4096), matching(r"[^\0]+", "an image")] | None = None

    def with_image(self, change: Callable[[str], str]) -> Self:
        return self.model_copy(update={"image": self.image and change(self.image)})


class HarnessConfig(Table):
    """`[harness]`."""

    tools: ToolList | None = None
    system_prompt: SystemPrompt | None = None
    summary_prompt: Name | None = None
    agent: AgentProgram | None = None
