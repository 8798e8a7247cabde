"""What a run's config and a task make of the harness: the prompt and the tools."""

from envfarm.config.harness import AgentProgram, HarnessConfig
from envfarm.harness.tool_set import BUILT_IN, ToolSet, choose
from envfarm.harness.toolbox import Toolbox
from envfarm.policy.models import Models
from envfarm.policy.protocol import Policy
from envfarm.policy.threads import AgentPolicy
from envfarm.task import Task

SYSTEM_PROMPT = (
    "You are a software engineer at a Linux machine{network}."
    " The project is in {workspace}. Do the task with the tools, then call submit."
)


class Harness:
    """Making one raises `InputError` if the config's tools cannot be had."""

    def __init__(self, config: HarnessConfig | None = None, models: Models | None = None) -> None:
        self.config = config or HarnessConfig()
        self._models = models
        self._default = choose(self.config.tools, BUILT_IN, "harness.tools")

    def check(self, task: Task) -> None:
        """Raises `InputError`, which names the key, if the task's tools cannot be had."""
        self._tools(task)

    def agent(self, task: Task, policy: Policy) -> AgentProgram | None:
        """None if the episode runs on the built-in loop, as any policy with no model does."""
        return (task.agent or self.config.agent) if isinstance(policy, AgentPolicy) else None

    def system_prompt(self, task: Task, workspace: str) -> str:
        if own := task.system_prompt or self.config.system_prompt:
            # Not `format`, as a prompt may show JSON.
            return own.replace("{workspace}", workspace)
        network = "" if task.network.rollout else " with no network"
        return SYSTEM_PROMPT.format(network=network, workspace=workspace)

    def toolbox(self, task: Task) -> Toolbox:
        """For one episode."""
        return Toolbox(self._models, self._tools(task), task)

    def _tools(self, task: Task) -> ToolSet:
        return choose(task.tools, self._default, "tools")
