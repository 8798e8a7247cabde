"""What the agent is told, and which tools it has."""

from envfarm.config.base import Name, Table


class HarnessConfig(Table):
    """`[harness]`."""

    summary_prompt: Name | None = None
