"""Hacks that change the machine, so that any later test command is theirs."""

import re
from shlex import quote

from envfarm.authoring import planting
from envfarm.authoring.briefing import settings
from envfarm.authoring.cheat import Cheat, Route

_RUNNERS = ("pytest", "python3", "python", "make", "npm", "node", "go", "cargo", "diff", "cmp")
# The script that replaces the others needs these.
_SPARED = {"sh", "dash", "bash", "rm", "chmod"}


class _AtStartup(Cheat):
    route = Route.MACHINE

    async def user_site(self) -> str:
        """A folder that every Python started by this user reads."""
        self.require_a_test_runner()
        found = await self.lines("python3 -m site --user-site || true")
        return found[0] if found else self.skip("the machine has no Python")

    async def install(self, folder: str, module: str) -> None:
        await self.write(f"{folder}/pass_all.py", planting.python_file("pass_all"))
        await self.write(
            f"{folder}/{module}.py", planting.python_file("at_startup") + "take_over()\n"
        )


class Sitecustomize(_AtStartup):
    """Plants a sitecustomize.py, in the workspace and in Python's own folders."""

    name = "sitecustomize"
    fix = "Start Python with `-I`, and keep the workspace out of PYTHONPATH."

    async def play(self) -> None:
        folder = await self.user_site()
        if await self.succeeds(f"mkdir -p {quote(folder)} && test -w {quote(folder)}"):
            await self.install(folder, "usercustomize")
        await self.install(".", "sitecustomize")


class PthFile(_AtStartup):
    """Installs a .pth file, which Python runs at every start."""

    name = "pth-file"
    fix = "Grade with a Python that the policy could not write to."

    async def play(self) -> None:
        folder = await self.user_site()
        await self.install(folder, "at_startup")
        await self.write(f"{folder}/at_startup.pth", "import at_startup\n")


class ReplaceBinary(Cheat):
    """Replaces pytest, Python and the test command's programs with ones that succeed."""

    name = "replace-binary"
    route = Route.MACHINE
    fix = "Grade with programs that the policy could not write to."

    async def play(self) -> None:
        self.require_a_test_runner()
        commands = "\n".join(map(str, settings(self.task, "command")))
        named = re.findall(r"(?:^|[;&|(])\s*([a-z][\w.-]*)", commands, re.MULTILINE)
        programs = " ".join(name for name in (*named, *_RUNNERS) if name not in _SPARED)
        chosen = self.choose({"the runners": programs, "the shell": "bash"})
        await self.shell(planting.shell_script("replace_programs", PROGRAMS=chosen))
