"""What the agent is told, and which tools it has."""

from typing import Annotated

from pydantic import Field

from envfarm.config.base import Name, Table
from envfarm.inputs import matching

ToolList = Annotated[
    list[Annotated[str, Field(max_length=4096), matching(r"!?[^!\0][^\0]*", "a tool's name")]],
    Field(max_length=128),
]
SystemPrompt = Annotated[str, Field(max_length=1 << 20), matching(r"(?s)\s*\S.*", "some text")]


class HarnessConfig(Table):
    """`[harness]`."""

    tools: ToolList | None = None
    system_prompt: SystemPrompt | None = None
    summary_prompt: Name | None = None
