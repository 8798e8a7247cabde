"""The shell tool. Each command gets a new shell, because one that is kept can wedge."""

import shlex

from pydantic import Field

from envfarm.harness.tool import MAX_OUTPUT_CHARS, Tool, ToolContext, ToolError

# Linux passes at most 128 KiB in one argument.
_MAX_COMMAND_BYTES = 120_000


class Shell(Tool):
    """Run a bash command in the workspace. Each call gets a new shell, with no terminal."""

    name = "shell"
    command: str = Field(min_length=1)
    timeout: float = Field(default=120, gt=0, description="Seconds until the command is killed.")
    background: bool = Field(default=False, description="Return at once, and log to a file.")

    async def run(self, context: ToolContext) -> str:
        script = _detached(self.command) if self.background else f"exec 2>&1; {self.command}"
        if len(script.encode()) > _MAX_COMMAND_BYTES:
            raise ToolError("The command is too long. Put it in a file with write_file.")
        timeout = (
            context.seconds_left if self.background else min(self.timeout, context.seconds_left)
        )
        result = await context.vm.exec(script, timeout=timeout, max_output=MAX_OUTPUT_CHARS)
        # The guest cuts long output itself. This second cut is for one that lies.
        output = (result.stdout + result.stderr)[: 2 * MAX_OUTPUT_CHARS].decode(errors="replace")
        if result.timed_out:
            return _with_note(output, f"Timed out after {round(timeout, 1):g} s, and was killed.")
        if result.exit_code:
            return _with_note(output, f"Exit code {result.exit_code}.")
        return output or "[No output.]"


def _detached(command: str) -> str:
    return (
        "log=$(mktemp /tmp/background-XXXXXX) || exit; "
        f'"$0" -c {shlex.quote(command)} >"$log" 2>&1 & '
        'echo "Started process $!. Its output goes to $log."'
    )


def _with_note(output: str, note: str) -> str:
    separator = "\n" if output and not output.endswith("\n") else ""
    return f"{output}{separator}[{note}]"
