"""The `command` grader: any test command, read by its exit status, JUnit XML or a reward file."""

import asyncio
import errno
import glob
import posixpath
from typing import Annotated, Self

from pydantic import AfterValidator, BaseModel, Field, model_validator
from pydantic_core import from_json

from envfarm import Attempt, GuestError, Score
from envfarm.errors import GraderError
from envfarm.farm.line import parse
from envfarm.farm.trees import put_tree
from envfarm.farm.vm import VM, ExecResult
from envfarm.task import WORKSPACE, ShellCommand
from envfarm_graders.broken import NOT_FOUND, missing_program
from envfarm_graders.junit import read_junit
from envfarm_graders.required import PASSED, RequiresTests

_OUTPUT_BYTES = 4000
_MAX_RESULT_FILES = 5000
_MAX_RESULT_BYTES = 16 << 20


def _as_guest_path(path: str) -> str:
    plain = posixpath.normpath(path)
    is_folder = path.endswith("/") or posixpath.basename(plain) in ("", ".", "..")
    if "\0" in path or is_folder or plain == WORKSPACE:
        raise ValueError(f"should be the path of a file in the VM (got {path!r})")
    return plain


_GuestPath = Annotated[str, Field(max_length=1000), AfterValidator(_as_guest_path)]


class _Reward(BaseModel):
    reward: float = Field(ge=0, le=1, strict=True, allow_inf_nan=False)


class _Found(BaseModel):
    lines: list[str]
    more: bool


class Command(RequiresTests):
    command: ShellCommand
    junit: _GuestPath | None = None
    """A file, or a pattern for several."""
    reward_file: _GuestPath | None = None

    @model_validator(mode="after")
    def _has_one_way_to_be_read(self) -> Self:
        if self.junit and self.reward_file:
            raise ValueError("give `junit` or `reward_file`, not both")
        if (self.listed or self.partial) and not self.junit:
            raise ValueError("fail_to_pass, pass_to_pass and partial need `junit`")
        if self.partial and not self.listed:
            raise ValueError("partial: needs fail_to_pass, or hiding a test would raise the score")
        return self

    async def grade(self, attempt: Attempt) -> Score:
        async with attempt.vm() as vm:
            await self._clear_results(vm)
            command = f"exec 2>&1; {self.command}"
            result = await vm.exec(command, timeout=self.timeout, max_output=_OUTPUT_BYTES)
            score = await self._score(vm, result)
        if result.exit_code == NOT_FOUND and (name := await missing_program(self.command, attempt)):
            raise GraderError(f"command: the task's image has no program {name!r}")
        return score

    async def _score(self, vm: VM, result: ExecResult) -> Score:
        if result.timed_out:
            reason = _with_output(f"the command took over {self.timeout:g} s", result)
            return Score(value=0, reason=reason, timed_out=True)
        if not (self.junit or self.reward_file):
            reason = _with_output(f"exit code {result.exit_code}", result)
            return Score(value=result.exit_code == 0, reason=reason)
        try:
            return await self._score_files(await self._read_results(vm), result)
        except (OSError, ValueError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            problem = f"{self.junit or self.reward_file}: {cause}; exit code {result.exit_code}"
            return Score(value=0, reason=_with_output(problem, result))

    async def _clear_results(self, vm: VM) -> None:
        """The policy may have planted them."""
        try:
            for path in await self._result_paths(vm):
                folder, name = posixpath.split(path)
                await put_tree(vm, folder, {name: None}, owned=True)
        except (OSError, ValueError) as error:
            raise GuestError(f"an earlier result file cannot be removed: {error}") from None

    async def _result_paths(self, vm: VM) -> list[str]:
        if not self.junit:
            return [vm.absolute(self.reward_file)] if self.reward_file else []
        pattern = posixpath.join(glob.escape(vm.workspace), self.junit)
        reply = await vm.link.call("glob", root="/", pattern=pattern, limit=_MAX_RESULT_FILES)
        if (found := parse(_Found, reply[0])).more:
            raise ValueError(f"over {_MAX_RESULT_FILES} files match")
        return found.lines[:_MAX_RESULT_FILES]

    async def _read_results(self, vm: VM) -> list[bytes]:
        # A process that the tests left behind must not rewrite them.
        await vm.link.call("kill_all")
        documents, room = [], _MAX_RESULT_BYTES
        for path in await self._result_paths(vm):
            documents.append(await vm.read(path, max_bytes=room))
            room -= len(documents[-1])
        if not documents:
            raise OSError(errno.ENOENT, "No such file")
        return documents

    async def _score_files(self, documents: list[bytes], result: ExecResult) -> Score:
        if self.reward_file:
            value = read_reward(documents[0])
            return Score(value=value, reason=_with_output(f"reward {value:g}", result))
        results = await asyncio.to_thread(read_junit, documents)
        # A runner that crashes may report only the tests that it got to.
        crashed = result.exit_code and all(r.outcome == PASSED for r in results.values())
        veto = f"exit code {result.exit_code}" if crashed else ""
        return self.score_results(results, _with_output("", result), veto)


def read_reward(data: bytes) -> float:
    try:
        text = data.decode("utf-8-sig").strip()
        # As `bc` writes a half, .5 is a number but is not JSON.
        given = from_json(text) if text.startswith("{") else {"reward": float(text)}
        return _Reward.model_validate(given).reward
    except ValueError:
        shown = data[:80].decode(errors="replace")
        raise ValueError(
            f'should hold a number from 0 to 1, or {{"reward": NUMBER}} (got {shown!r})'
        ) from None


def _with_output(reason: str, result: ExecResult) -> str:
    return f"{reason}\n{(result.stdout + result.stderr).decode(errors='replace')}".strip()
