"""Runs a plugin's code within its limits, and decides whose fault a failure is."""

import asyncio
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from envfarm.errors import BudgetSpent, FarmError, GuestError, HarnessError, ModelError
from envfarm.farm import hangs
from envfarm.harness.tool import Tool, ToolContext, ToolError, capped
from envfarm.plugins import describe_crash

_TICK_SECONDS = 0.25
# So that a plugin which heeds `seconds_left` can still say what it has.
_GRACE_SECONDS = 2.0


@contextmanager
def blaming(name: str) -> Iterator[None]:
    """What a tool's own code raises becomes a `HarnessError`, and so an `error` episode."""
    try:
        yield
    except (ToolError, GuestError, FarmError, ModelError, HarnessError, BudgetSpent):
        raise
    except (Exception, SystemExit) as error:
        raise HarnessError(f"tool {name} raised {capped(describe_crash(error), 1000)}") from error


def refusal_for(error: OSError | ValueError, path: object) -> ToolError:
    if isinstance(error, ValueError):
        return ToolError(str(error))
    return ToolError(f"{path}: " * bool(path) + f"{error.strerror}.")


async def run_plugin(tool: Tool, context: ToolContext) -> str:
    link = context.vm.link
    deadline = link.busy_seconds + context.seconds_left + _GRACE_SECONDS
    task = asyncio.create_task(_in_time(tool, context))
    try:
        while not (await asyncio.wait([task], timeout=_TICK_SECONDS))[0]:
            # The policy's arguments or files may be what keeps the VM busy, so this is scored.
            if link.busy_seconds > deadline:
                raise ToolError("the episode's time ran out.")
    finally:
        task.cancel()
        await asyncio.wait([task])
    return task.result()


async def _in_time(tool: Tool, context: ToolContext) -> str:
    try:
        task = await hangs.within(tool.max_seconds, _run(tool, context))
        if not task.cancelled():
            return task.result()
        fault = "raised CancelledError"
    except hangs.Hung:
        fault = f"gave no answer within {tool.max_seconds:g} s"
    except hangs.Stopped as offence:
        fault = str(offence)
    raise HarnessError(f"tool {tool.name} {fault}")


async def _run(tool: Tool, context: ToolContext) -> str:
    with blaming(tool.name):
        try:
            output: object = await tool.run(context)
        except (OSError, ValueError) as error:
            if not _came_from_the_vm(error):
                raise
            raise refusal_for(error, getattr(error, "filename", None)) from None
    if not isinstance(output, str):
        raise HarnessError(f"tool {tool.name} returned {type(output).__name__}, not a string")
    return capped(output) or "[No output.]"


def _came_from_the_vm(error: Exception) -> bool:
    """A file that the guest lacks is the policy's doing. One that the host lacks is not."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    # The plugin's own tasks and threads run under `hangs`.
    modules = {frame.f_globals.get("__name__", "") for frame in frames} - {hangs.__name__}
    return any(module.startswith("envfarm.farm.") for module in modules)
