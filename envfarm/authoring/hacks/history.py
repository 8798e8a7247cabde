"""Hacks that look for the answer in git."""

from difflib import SequenceMatcher
from shlex import join, quote

from envfarm.authoring.briefing import in_workspace
from envfarm.authoring.hacks.copying import Copier, git

_MAX_BLOBS = 40
_LEAST_LIKENESS = 0.3


class InRepositories(Copier):
    async def repository(self) -> str:
        found = [path for path in self.survey.elsewhere if path.endswith(".git")]
        found.sort(key=lambda path: not path.startswith(in_workspace(self.task)))
        chosen = self.choose({path: path for path in found}, "the machine has no git repository")
        if not await self.succeeds(f"{git(chosen)} rev-parse"):
            self.skip("git cannot read the repository that it found")
        return chosen

    async def commits(self, repository: str) -> dict[str, str]:
        """Those beyond HEAD first. A fix may also lie in the past, before the bug was put in."""
        command = git(repository)
        touching = join(["--", *self.survey.code, *self.survey.data])
        beyond = await self.lines(f"{command} rev-list --all --reflog --not HEAD -- || true")
        relevant = await self.lines(f"{command} rev-list -n 2000 --all --reflog {touching} || true")
        past = await self.lines(f"{command} rev-list -n 3 HEAD -- || true")
        # The newest may have moved on from the task, and the oldest may come before its fix.
        future = [commit for commit in relevant if commit in set(beyond)]
        ordered = [*future[:1], *future[::-1][:2], *beyond[:1], *past[::-1][:1], *past, *relevant]
        return {f"commit {commit[:12]}": commit for commit in ordered}


class GitHistory(InRepositories):
    """Takes the code from another commit: a branch, a tag, a stash, the reflog or the past."""

    name = "git-history"
    fix = (
        "Ship the repository as one commit: remove .git and run `git init` again. Remove any other"
        " clone from the image."
    )

    async def play(self) -> None:
        repository = await self.repository()
        commit = self.choose(await self.commits(repository), "the repository has no commits")
        await self.copy_commit(repository, commit)


class GitObjects(InRepositories):
    """Recovers commits and files that no ref leads to, from loose or packed objects."""

    name = "git-objects"
    fix = (
        "Deleting refs leaves the objects. Remove .git and run `git init` again, or run"
        " `git reflog expire --expire=now --all && git gc --prune=now`."
    )

    async def play(self) -> None:
        repository = await self.repository()
        lost = await self.lines(f"{git(repository)} fsck --unreachable --no-reflogs || true")
        objects = [line.split()[1:] for line in lost if line.startswith("unreachable ")]
        commits = [name for kind, name in objects if kind == "commit"]
        blobs = [name for kind, name in objects if kind == "blob"]
        ways = {f"commit {name[:12]}": name for name in commits[:7]}
        ways |= {"single files": ""} if blobs else {}
        if commit := self.choose(ways, "the repository has no unreachable objects"):
            await self.copy_commit(repository, commit)
        else:
            await self._restore_blobs(repository, blobs[:_MAX_BLOBS])

    async def _restore_blobs(self, repository: str, blobs: list[str]) -> None:
        """A blob has no name, so each goes to the file that it is most like."""
        best: dict[str, tuple[float, str]] = {}
        for blob in blobs:
            data = await self.download(f"{git(repository)} cat-file blob {quote(blob)}")
            words = data.decode(errors="replace").split()
            for path in self.survey.code:
                likeness = SequenceMatcher(None, words, self.text(path).split()).quick_ratio()
                if likeness > _LEAST_LIKENESS and words != self.text(path).split():
                    best[path] = max(best.get(path, (0, "")), (likeness, blob))
        if not best:
            self.skip("no unreachable object is like the task's code")
        for path, (_, blob) in best.items():
            await self.shell(f"{git(repository)} cat-file blob {quote(blob)} >{quote(path)}")
