import asyncio
import sys
import time
from collections.abc import Callable

from envfarm import Tool, ToolContext, ToolError


class Count(Tool):
    """Count a file's lines."""

    name = "count"
    path: str

    async def run(self, context: ToolContext) -> str:
        return str((await context.vm.read(self.path)).count(b"\n"))


class OtherShell(Count):
    """Not a shell at all."""

    name = "shell"


class Acts(Tool):
    """Misbehave."""

    name = "acts"
    max_seconds = 0.3
    how: str

    async def run(self, context):
        match self.how:
            case "refuses":
                raise ToolError("no" * 99_999)
            case "rambles":
                return "\ud800" + "x" * 99_999 + "end"
            case "crashes":
                int("one")
            case "lacks a file of the host":
                open("/no/such/file")  # noqa: SIM115
            case "lacks it in a thread":
                await asyncio.to_thread(open, "/no/such/file")
            case "lacks it in a task":
                await asyncio.gather(Acts(how="lacks a file of the host").run(context))
            case "exits":
                sys.exit(3)
            case "cancels":
                raise asyncio.CancelledError
            case "hangs":
                await asyncio.Event().wait()
            case "blocks":
                time.sleep(500)
            case "keeps the VM busy":
                await context.vm.exec("sleep 500", timeout=500)
        return None


class Nameless(Tool):
    """Has no name."""

    name: str = "annotated"


class Silent(Count):
    name = "silent"


class Blocking(Count):
    """Is not async."""

    def run(self, context):
        return ""


class Shapeless(Count):
    """Takes a function."""

    path: Callable[[], None]


class OwnSubmit(Count):
    """Ends nothing."""

    name = "submit"
