"""The shell tool. Each command gets a new shell, because one that is kept can wedge."""

import re
import shlex

from pydantic import Field

from envfarm.harness.job_tools import PollJob, start_job
from envfarm.harness.tool import MAX_OUTPUT_CHARS, Tool, ToolContext, ToolError, shown, with_note

# Linux passes at most 128 KiB in one argument.
_MAX_COMMAND_BYTES = 120_000

FAILURE_NOTE = re.compile(r"\[(Exit code \d+|Timed out after .*)\.\]\Z")
"""How the output of a command that failed ends."""


class Shell(Tool):
    """Run a bash command in the workspace. Each call gets a new shell, with no terminal."""

    name = "shell"
    command: str = Field(min_length=1)
    timeout: float = Field(default=120, gt=0, description="Seconds until the command is killed.")
    background: bool = Field(
        default=False, description="Return at once, and let it run with no timeout."
    )

    async def run(self, context: ToolContext) -> str:
        if not self.background:
            timeout = min(self.timeout, context.seconds_left)
            return await _run(context, f"exec 2>&1; {self.command}", timeout)
        if PollJob.name in context.tools:
            return await start_job(context, _checked(self.command))
        return await _run(context, _logging_to_a_file(self.command), context.seconds_left)


async def _run(context: ToolContext, script: str, timeout: float) -> str:
    result = await context.vm.exec(_checked(script), timeout=timeout, max_output=MAX_OUTPUT_CHARS)
    output = shown(result.stdout + result.stderr)
    if result.timed_out:
        return with_note(output, f"Timed out after {round(timeout, 1):g} s, and was killed.")
    if result.exit_code:
        return with_note(output, f"Exit code {result.exit_code}.")
    return output or "[No output.]"


def _checked(script: str) -> str:
    if len(script.encode()) > _MAX_COMMAND_BYTES:
        raise ToolError("The command is too long. Put it in a file with write_file.")
    return script


def _logging_to_a_file(command: str) -> str:
    """For a tool set that cannot poll a job."""
    return (
        "log=$(mktemp /tmp/background-XXXXXX) || exit; "
        f'"$0" -c {shlex.quote(command)} >"$log" 2>&1 & '
        'echo "Started process $!. Its output goes to $log."'
    )
