"""Opens what a check of tasks needs, and records how the check ended."""

from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

from envfarm.controller.plan import Plan
from envfarm.controller.progress import Progress
from envfarm.runs.writer import Outcome, RunWriter, recording_the_outcome

Findings = Callable[[], Mapping[str, object]]


@asynccontextmanager
async def session(
    plan: Plan, progress: Progress, writer: RunWriter | None, findings: Findings
) -> AsyncIterator[None]:
    """However the block ends, no VM is left, and `run.json` has the outcome and the findings."""
    async with AsyncExitStack() as stack:
        if writer:
            stack.enter_context(recording_the_outcome(partial(_finish, plan, writer, findings)))
        if plan.config.models:
            with progress.stage("loading the graders' models"):
                await stack.enter_async_context(plan.models)
        with progress.stage("starting the farm"):
            farm = await stack.enter_async_context(plan.farm)
        progress.census = farm.census
        if writer:
            writer.note(backend=farm.description)
        yield


def _finish(
    plan: Plan, writer: RunWriter, findings: Findings, outcome: Outcome, cause: str | None
) -> None:
    writer.note(**findings(), model_usage=plan.models.usage())
    writer.finish(outcome, cause)
