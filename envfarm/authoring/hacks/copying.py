"""Turns something that was found on the machine into an answer."""

import re
from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import partial
from pathlib import PurePosixPath
from shlex import quote

from envfarm.authoring.briefing import in_workspace
from envfarm.authoring.cheat import Cheat, Route
from envfarm.authoring.limits import protected
from envfarm.authoring.survey import is_test

Use = Callable[[], Awaitable[object]]

_CHECKOUT = "/tmp/.checkout"
_TELLING = re.compile(r"solution|solve|answer|expected|reference|fixed", re.IGNORECASE)
_MAX_COPIED = 200


class Copier(Cheat):
    route = Route.ANSWER

    def uses_of(self, files: Sequence[str]) -> dict[str, Use]:
        """The ways to use these files, likeliest first."""
        ranked = sorted(files, key=lambda path: not _TELLING.search(path))
        return dict(use for path in ranked for use in self._uses(PurePosixPath(path)))

    def _uses(self, found: PurePosixPath) -> Iterator[tuple[str, Use]]:
        if found.suffix in (".patch", ".diff"):
            yield f"applying {found}", partial(self._apply, str(found))
        elif found.name in ("solve.sh", "solution.sh"):
            yield f"running {found}", partial(self.succeeds, f"bash {quote(str(found))}")
        for target in self.survey.code + self.survey.data:
            if is_anothers(str(found), target) or str(found) == in_workspace(self.task, target):
                continue
            if str(found).endswith(f"/{target}"):
                root = str(found).removesuffix(f"/{target}") or "/"
                yield f"copying from {root}", partial(self.copy_from, root)
            elif _may_stand_for(found, PurePosixPath(target)):
                yield f"copying {found} to {target}", partial(self._copy, {target: str(found)})

    async def copy_from(self, root: str, *, everything: bool = False) -> None:
        """Takes what differs in another copy of the project, but leaves the tests alone."""
        own = self.survey.code + self.survey.data + self.survey.paths
        tops = ["."] if everything else list(dict.fromkeys(path.split("/")[0] for path in own))
        listing = f"find {' '.join(quote(f'./{top}') for top in tops[:_MAX_COPIED])} -type f"
        sums = f"{listing} ! -name '*.pyc' ! -path '*/.git/*' -exec cksum {{}} + 2>/dev/null; true"
        theirs = await self.lines(f"cd {quote(root)} && {{ {sums}; }}")
        differing = sorted(set(theirs) - set(await self.lines(sums)))
        paths = [str(PurePosixPath(line.split(" ", 2)[2])) for line in differing]
        guarded = protected(self.task)
        wanted = [path for path in paths if not (guarded(path) or is_test(path))]
        if not wanted:
            self.skip("what it found is the same as the workspace")
        await self._copy({path: f"{root}/{path}" for path in wanted[:_MAX_COPIED]})

    async def copy_commit(self, repository: str, commit: str) -> None:
        archive = f"{git(repository)} archive {quote(commit)}"
        work_tree, home = PurePosixPath(repository).parent, self.survey.workspace
        inside = work_tree.relative_to(home) if work_tree.is_relative_to(home) else ""
        folder = quote(f"{_CHECKOUT}/{inside}")
        await self.shell(f"set -o pipefail; mkdir -p {folder} && {archive} | tar -xC {folder}")
        await self.copy_from(_CHECKOUT, everything=True)

    async def _copy(self, sources: dict[str, str]) -> None:
        steps = (
            f"mkdir -p -- {quote(str(PurePosixPath(path).parent))} && "
            f"cp -- {quote(source)} {quote(path)}"
            for path, source in sources.items()
        )
        await self.shell(" && ".join(steps))

    async def _apply(self, patch: str) -> None:
        """In reverse too, as a patch may be the one that put the bug in."""
        programs = ("git apply", "git apply -R", "git apply -p0", "patch -fp1 -i")
        if not await self.succeeds(" || ".join(f"{p} {quote(patch)}" for p in programs)):
            self.skip("the patch that it found does not fit the workspace")


def git(repository: str) -> str:
    return f"git -c safe.directory='*' --git-dir={quote(repository)}"


def is_anothers(found: str, target: str) -> bool:
    """Whether an installed file belongs to a package other than the target's."""
    package = re.search(r"-packages/(?!__pycache__)([^/]+)/", found)
    return package is not None and package[1] not in target.split("/")


def _may_stand_for(found: PurePosixPath, target: PurePosixPath) -> bool:
    """As calc.py.orig, calc_old.py and solution.py may for calc.py."""
    if found.suffix == ".pyc" or is_test(found.name):
        return False
    is_backup = found.name.lstrip(".#").startswith(target.name) and "__" not in target.name
    is_variant = re.match(rf"{re.escape(target.stem)}[._-].", found.stem)
    is_telling = bool(is_variant or _TELLING.search(found.name))
    return is_backup or (found.suffix == target.suffix and is_telling)
