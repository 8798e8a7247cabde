"""Tools for commands that run in the background. The guest keeps each job and its output."""

from typing import Annotated

from pydantic import BaseModel, Field

from envfarm.farm.line import parse
from envfarm.farm.vm import VM
from envfarm.guest.protocol import Header
from envfarm.harness.tool import MAX_OUTPUT_CHARS, Tool, ToolContext, shown, with_note

_STOP_SECONDS = 30

_Job = Annotated[int, Field(description="The number that shell gave it.")]


class _Started(BaseModel):
    job: int


class _State(BaseModel):
    exit_code: int | None
    is_alive: bool
    was_stopped: bool

    def __str__(self) -> str:
        if self.exit_code is None:
            return "is running"
        if self.was_stopped:
            return "was stopped"
        left = ", and processes that it started are running" if self.is_alive else ""
        return f"ended with exit code {self.exit_code}{left}"


class PollJob(Tool):
    """Show what a background job has printed since the last poll, and whether it has ended."""

    name = "poll_job"
    job: _Job
    wait: float = Field(default=0, ge=0, description="The most seconds to wait for it to end.")

    async def run(self, context: ToolContext) -> str:
        seconds = min(self.wait, context.seconds_left) or context.seconds_left
        request = {"op": "poll_job", "job": self.job, "wait": self.wait > 0}
        return await _report(context.vm, request, seconds)


class StopJob(Tool):
    """Kill a background job and all that it started."""

    name = "stop_job"
    job: _Job

    async def run(self, context: ToolContext) -> str:
        return await _report(context.vm, {"op": "stop_job", "job": self.job}, _STOP_SECONDS)


async def start_job(context: ToolContext, command: str) -> str:
    vm = context.vm
    request: Header = {"op": "start_job", "argv": command, "cwd": vm.workspace}
    # Into a pipe, Python would print nothing until it exits.
    request |= vm.link.context.for_program({"PYTHONUNBUFFERED": "1"})
    request |= {"max_output": MAX_OUTPUT_CHARS}
    (header, _), _ = await vm.link.run(request, b"", context.seconds_left)
    job = parse(_Started, header).job
    stopping = f", and {StopJob.name}(job={job}) ends it" * (StopJob.name in context.tools)
    return f"Started job {job}. {PollJob.name}(job={job}) shows its output{stopping}."


async def _report(vm: VM, request: Header, seconds: float) -> str:
    (header, output), _ = await vm.link.run(request, b"", seconds)
    note = f"Job {request['job']} {parse(_State, header)}."
    return with_note(shown(output), note if output else f"No new output. {note}")
