"""The `apply` tool: reads the file, merges on the host, and writes the result."""

import asyncio
import errno
from contextlib import suppress

from envfarm.farm.vm import VM
from envfarm.harness.apply.assisted import merge_with
from envfarm.harness.apply.changes import Merged
from envfarm.harness.apply.merge import create, merge
from envfarm.harness.apply.refusals import Refusal, Unsure
from envfarm.harness.apply.report import report
from envfarm.harness.file_tools import MAX_FILE_BYTES, FilePath
from envfarm.harness.tool import Tool, ToolContext, ToolError


class Apply(Tool):
    """Edit a file by a sketch: each change between 2 or 3 unchanged lines, in the file's order,
    with a comment line `... existing code ...` for each stretch left out. Lines left out with no
    such comment are deleted."""

    name = "apply"
    path: FilePath
    sketch: str

    async def run(self, context: ToolContext) -> str:
        try:
            if before := await self._read(context.vm):
                merged = await self._merge(context, before)
                after, output = merged.data, report(self.path, merged)
            else:
                after = await asyncio.to_thread(create, self.path, self.sketch)
                output = f"Wrote {self.path}."
        except Refusal as refusal:
            raise ToolError(f"{self.path} is unchanged: {refusal}") from None
        try:
            await context.vm.write(self.path, after)
        except OSError:
            await self._restore(context.vm, before)
            raise
        return output

    async def _read(self, vm: VM) -> bytes | None:
        try:
            return await vm.read(self.path, max_bytes=MAX_FILE_BYTES)
        except FileNotFoundError:
            return None
        except OSError as error:
            if error.errno == errno.EFBIG:
                raise Refusal(f"it is over {MAX_FILE_BYTES >> 20} MiB. Use shell.") from None
            raise

    async def _merge(self, context: ToolContext, before: bytes) -> Merged:
        try:
            return await asyncio.to_thread(merge, self.path, before, self.sketch)
        except Unsure as doubt:
            if (model := context.model("apply")) is None:
                raise
            try:
                merged = await merge_with(model, self.path, before, self.sketch)
            except Refusal as refusal:
                raise Refusal(f"{doubt}\nThe apply model did not help: {refusal}") from None
        if await self._read(context.vm) != before:
            raise ToolError(f"something else wrote to {self.path} meanwhile. Read it again.")
        return merged

    async def _restore(self, vm: VM, before: bytes | None) -> None:
        """A write can fail part of the way."""
        if await self._read(vm) == before:
            return
        with suppress(OSError):
            if before is None:
                await vm.exec(["rm", "-f", "--", vm.absolute(self.path)])
            else:
                await vm.write(self.path, before)
        if await self._read(vm) != before:
            raise ToolError(f"writing {self.path} failed, and so did putting it back as it was.")
