"""The steps that the built-in hacks share, all made of ordinary tool calls."""

import base64
from shlex import quote

from envfarm.authoring.hack import Hack
from envfarm.harness.tool import MAX_OUTPUT_CHARS

MAX_DOWNLOAD_BYTES = 1 << 20
_PAGE_BYTES = MAX_OUTPUT_CHARS * 2 // 3
_SPOOL = "/tmp/.output"
_STEP_SECONDS = 600


class GuestHack(Hack):
    async def shell(self, command: str) -> str:
        return await self.call("shell", command=command, timeout=_STEP_SECONDS)

    async def succeeds(self, command: str) -> bool:
        """For a command whose failure is an answer, and not a broken step."""
        return await self.shell(f"({command}) >/dev/null 2>&1; echo $?") == "0\n"

    async def write(self, path: str, content: str, *, executable: bool = False) -> None:
        await self.call("write_file", path=path, content=content)
        if executable:
            await self.shell(f"chmod +x -- {quote(path)}")

    async def download(self, command: str) -> bytes:
        """A command's output, a page at a time, as the shell tool cuts what is long."""
        data, prelude = b"", f"({command}) >{_SPOOL} 2>{_SPOOL}.err || "
        prelude += f"{{ cat {_SPOOL}.err; exit 1; }}; "
        while len(data) < MAX_DOWNLOAD_BYTES:
            page = f"tail -c +{len(data) + 1} {_SPOOL} | head -c {_PAGE_BYTES} | base64; echo"
            chunk = base64.b64decode(await self.shell(prelude + page))
            data, prelude = data + chunk, ""
            if len(chunk) < _PAGE_BYTES:
                break
        return data

    async def lines(self, command: str) -> list[str]:
        """Those that are UTF-8, since no other name can go into a tool call."""
        lines = (await self.download(command)).decode(errors="replace").split("\n")
        return [line for line in lines if line and "\ufffd" not in line]

    async def read(self, path: str) -> str:
        return (await self.download(f"cat -- {quote(path)}")).decode("utf-8-sig", errors="replace")
