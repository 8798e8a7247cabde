from envfarm import Tool, ToolContext


class CountLines(Tool):
    """Count a file's lines."""

    name = "count_lines"
    path: str

    async def run(self, context: ToolContext) -> str:
        return str((await context.vm.read(self.path)).count(b"\n"))
