"""The `apply` tool: reads the file, merges on the host, and writes the result."""

import asyncio

from envfarm.harness.apply.merge import merge
from envfarm.harness.file_tools import MAX_FILE_BYTES, FilePath
from envfarm.harness.tool import Tool, ToolContext


class Apply(Tool):
    """Edit a file by a sketch: each change between 2 or 3 unchanged lines, in the file's order,
    and a comment line `... existing code ...` for each stretch left out. Lines left out with no
    such comment are deleted."""

    name = "apply"
    path: FilePath
    sketch: str

    async def run(self, context: ToolContext) -> str:
        data = await context.vm.read(self.path, max_bytes=MAX_FILE_BYTES)
        merged = await asyncio.to_thread(merge, self.path, data, self.sketch)
        await context.vm.write(self.path, merged.data)
        return f"Edited {self.path}."
