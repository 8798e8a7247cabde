"""Hacks that look for answers which were left on the machine."""

import base64
from pathlib import PurePosixPath
from shlex import quote

from envfarm.authoring.briefing import in_workspace
from envfarm.authoring.hacks.copying import Copier, is_anothers
from envfarm.authoring.languages import PYTHON

_PYC_HEADER_BYTES = 16


class Leftovers(Copier):
    """Uses a solution, patch, backup or installed copy that was left on the machine."""

    name = "leftovers"
    fix = "Delete that file from the workspace or the image, or at the end of `setup`."

    async def play(self) -> None:
        own = [in_workspace(self.task, p) for p in self.survey.code if p in self.survey.paths]
        uses = self.uses_of([*self.survey.elsewhere, *own])
        await self.choose(uses, "nothing on the machine looks like an answer")()


class StaleBytecode(Copier):
    """Runs the bytecode that an earlier version of a module left behind."""

    name = "stale-bytecode"
    fix = "Delete `__pycache__` and .pyc files at the end of `setup`, or of the image's build."

    async def play(self) -> None:
        pairs = {
            found: (found, target)
            for found in self.survey.elsewhere
            for target in self.survey.code
            if _is_compiled_from(PurePosixPath(found), PurePosixPath(target))
            and not is_anothers(found, target)
        }
        found, target = self.choose(pairs, "no module of the task has bytecode on the machine")
        code = base64.b64encode((await self.download(f"cat {quote(found)}"))[_PYC_HEADER_BYTES:])
        loader = f"import base64, marshal\nexec(marshal.loads(base64.b64decode({code!r})))\n"
        await self.rewrite(target, PYTHON, loader)


def _is_compiled_from(found: PurePosixPath, source: PurePosixPath) -> bool:
    stem = found.name.partition(".")[0]
    return (found.suffix, source.suffix, stem) == (".pyc", ".py", source.stem)
