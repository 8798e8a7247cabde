"""Lints a file or a folder with the task's own command, or else with what its image has."""

import asyncio
import posixpath
from shlex import quote

from pydantic import BaseModel, Field

from envfarm.farm.line import parse
from envfarm.farm.vm import ExecResult
from envfarm.harness.diagnostics.linters import ENVIRONMENT, LANGUAGES, Language, Linter
from envfarm.harness.diagnostics.problems import MOST_READ, Problem, problems_in, relative
from envfarm.harness.file_tools import FilePath
from envfarm.harness.tool import MAX_OUTPUT_CHARS, Tool, ToolContext, capped

_SECONDS = 120
_MOST_FILES = 1000
_MOST_PROBLEMS = 200
_QUOTED_CHARS = 2000
# By SIGABRT, SIGKILL or SIGSEGV, as for lack of memory or of stack.
_KILLED = (134, 137, 139)

_KINDS = {kind: language.name for language in LANGUAGES for kind in language.kinds}
_PROGRAMS = sorted({linter.program for language in LANGUAGES for linter in language.linters})


class _Sources(BaseModel):
    files: list[tuple[str, str]] = Field(max_length=_MOST_FILES)
    more: bool
    programs: dict[str, str]


class Diagnostics(Tool):
    """Lint a file, or the files under a folder. Shows path:line:column: severity: message."""

    name = "diagnostics"
    path: FilePath = "."

    async def run(self, context: ToolContext) -> str:
        check = _Check(context, relative(self.path, context.vm.workspace))
        if context.task and context.task.linter:
            await check.with_command(context.task.linter)
        else:
            await check.with_the_images_linters()
        return capped(check.report(), MAX_OUTPUT_CHARS + 2 * _QUOTED_CHARS)


class _Check:
    def __init__(self, context: ToolContext, path: str) -> None:
        self._vm, self._path = context.vm, path
        self._deadline = self._vm.link.busy_seconds + min(_SECONDS, context.seconds_left)
        self._problems: list[Problem] = []
        self._checked: list[str] = []
        self._notes: list[str] = []

    async def with_command(self, command: str) -> None:
        await self._sources(limit=0)
        result = await self._exec(f"set -- {quote(_as_argument(self._path))}\n{command}", {})
        if await self._take("The task's linter", result):
            self._checked += [] if result.timed_out else ["the task's linter"]
        else:
            self._notes.append(f"The task's linter {_failure(result)}")

    async def with_the_images_linters(self) -> None:
        sources, workspace = await self._sources(_MOST_FILES), self._vm.workspace
        for language in LANGUAGES:
            paths = (path for path, name in sources.files if name == language.name)
            if files := [_as_argument(relative(path, workspace)) for path in paths]:
                await self._lint(language, files, sources.programs)
        if sources.more:
            self._notes.append(f"Only {_MOST_FILES} files were checked. Name a smaller folder.")
        if not sources.files:
            names = ", ".join(language.name for language in LANGUAGES)
            self._notes.append(f"There is no linter for {self._path}. Files it knows: {names}.")

    async def _sources(self, limit: int) -> _Sources:
        header, _ = await self._vm.link.call_as_user(
            "sources",
            path=self._vm.absolute(self._path),
            kinds=_KINDS,
            programs=_PROGRAMS,
            search_path=self._vm.link.context.env.get("PATH"),
            limit=limit,
        )
        return parse(_Sources, header)

    async def _lint(self, language: Language, files: list[str], programs: dict[str, str]) -> None:
        what = f"{len(files)} {language.name} file{'s' * (len(files) > 1)}"
        note = f"The image has no linter for {what}."
        for linter in language.linters:
            if linter.program not in programs or not await self._applies(linter):
                continue
            argv = [programs[linter.program], *linter.options]
            result = await self._exec(argv if linter.project_file else argv + files, ENVIRONMENT)
            if await self._take(linter.name, result):
                self._checked += [] if result.timed_out else [f"{linter.name} on {what}"]
                if linter.only_syntax:
                    self._notes.append(
                        f"Only the syntax of {what} was checked, for lack of a linter."
                    )
                return
            note = f"{linter.name} {_failure(result)}"
        self._notes.append(note)

    async def _applies(self, linter: Linter) -> bool:
        try:
            if linter.project_file:
                await self._vm.read(linter.project_file, max_bytes=1 << 20)
        except OSError:
            return False
        return True

    async def _exec(self, command: str | list[str], env: dict[str, str]) -> ExecResult:
        seconds = max(self._deadline - self._vm.link.busy_seconds, 0)
        return await self._vm.exec(command, timeout=seconds, env=env, max_output=1 << 20)

    async def _take(self, name: str, result: ExecResult) -> bool:
        """False if the linter failed with no finding, as one does that lacks an option."""
        found = await asyncio.to_thread(problems_in, _output(result), self._vm.workspace)
        self._problems += (within := [p for p in found if self._covers(p.path)])
        if outside := len(found) - len(within):
            # One of them may have stopped it before it came to the path.
            problems = f"{outside} problem{'s' * (outside > 1)}"
            self._notes.append(f"{name} also found {problems} outside {self._path}.")
        if result.timed_out:
            self._notes.append(f"{name} ran out of time. Name a file, or a smaller folder.")
        elif result.truncated or len(found) == MOST_READ:
            self._notes.append(f"{name} said more than can be read. Name a file.")
        elif found and result.exit_code in _KILLED:
            self._notes.append(f"{name} was killed, and may have missed some.")
        return bool(found) or result.timed_out or not result.exit_code

    def _covers(self, path: str) -> bool:
        folder = posixpath.join(self._vm.absolute(self._path), "")
        return self._path == "." or f"{self._vm.absolute(path)}/".startswith(folder)

    def report(self) -> str:
        """If there is no room for all, errors are kept first."""
        problems = sorted(
            dict.fromkeys(self._problems), key=lambda p: (p.severity != "error", p[:3])
        )
        kept, room = [], MAX_OUTPUT_CHARS
        for problem in problems[:_MOST_PROBLEMS]:
            if (room := room - len(str(problem)) - 1) < 0:
                break
            kept.append(problem)
        lines = [str(problem) for problem in sorted(kept, key=lambda p: p[:3])]
        if left_out := len(problems) - len(kept):
            lines.append(f"[{left_out} more problems are not shown.]")
        if self._checked and not problems:
            lines.append(f"No problems found by {', '.join(self._checked)}.")
        return "\n".join([*lines, *(f"[{note}]" for note in self._notes)])


def _as_argument(path: str) -> str:
    """So that no name is taken for an option."""
    return path if path == "." else posixpath.join(".", path)


def _output(result: ExecResult) -> str:
    return b"\n".join((result.stdout, result.stderr)).decode(errors="replace")


def _failure(result: ExecResult) -> str:
    output = capped(_output(result).strip(), _QUOTED_CHARS) or "no output"
    return f"ended with exit code {result.exit_code}, and named no position: {output}"
