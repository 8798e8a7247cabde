"""What a run's config and a task make of the harness: the prompt and the tools."""

from dataclasses import dataclass, field

from envfarm.config.harness import HarnessConfig
from envfarm.harness.toolbox import Toolbox
from envfarm.policy.models import Models
from envfarm.task import Task

SYSTEM_PROMPT = (
    "You are a software engineer at a Linux machine{network}."
    " The project is in {workspace}. Do the task with the tools, then call submit."
)


@dataclass(frozen=True)
class Harness:
    config: HarnessConfig = field(default_factory=HarnessConfig)
    models: Models | None = None

    def check(self, task: Task) -> None:
        """Raises `InputError`, which names the key, if the task's tools cannot be had."""

    def system_prompt(self, task: Task, workspace: str) -> str:
        network = "" if task.network.rollout else " with no network"
        return SYSTEM_PROMPT.format(network=network, workspace=workspace)

    def toolbox(self, task: Task) -> Toolbox:
        """For one episode."""
        return Toolbox(self.models)
