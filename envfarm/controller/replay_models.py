"""The models of a replay's tools. `apply` is answered from the record wherever that is enough."""

import logging
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from envfarm.config import ModelConfig
from envfarm.episode import ToolCall
from envfarm.errors import InputError, ModelError
from envfarm.farm.vm import VM
from envfarm.files import Submission
from envfarm.harness.apply.refusals import Refusal
from envfarm.harness.apply.report import report
from envfarm.harness.apply.source import shown, split_lines
from envfarm.harness.apply.tool import Apply
from envfarm.harness.apply.verifying import verify
from envfarm.harness.file_tools import MAX_FILE_BYTES
from envfarm.policy.chat import ChatModel, Completion
from envfarm.policy.models import Models

_log = logging.getLogger(__name__)

_PLACE = re.compile(r"@@ line ([0-9]{1,9}) @@")
_LEFT_OUT = re.compile(r"([-+])\[([0-9]{1,9}) more lines\]")
_LINES_BESIDE_A_GAP = 5


class RecordedModels(Models):
    """A model is loaded only when a tool asks it, so most replays need no key and no weights."""

    def __init__(self, configs: Mapping[str, ModelConfig], submission: Submission) -> None:
        super().__init__({})
        self.playing: tuple[VM, ToolCall] | None = None
        self._configs = configs
        self._submission = submission
        self._loaded: dict[str, ChatModel] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._configs

    def get(self, name: str) -> ChatModel:
        return _OnDemand(self, name)

    async def recall(self) -> str | None:
        """The merged file that the apply model gave for the call that is being played."""
        assert self.playing
        vm, call = self.playing
        if call.tool != Apply.name or not {"path", "sketch"} <= call.args.keys():
            return None
        path, sketch = call.args["path"], call.args["sketch"]
        before = await vm.read(path, max_bytes=MAX_FILE_BYTES)
        answers = [patched(shown(before), sketch, call.output)]
        if final := self._submission.get(posixpath.relpath(vm.absolute(path), vm.workspace)):
            answers.append(shown(final.data))
        for answer in answers:
            with suppress(Refusal):
                if _fits(call.output, report(path, verify(path, before, sketch, answer))):
                    return answer
        return None

    async def load(self, name: str) -> ChatModel:
        if name not in self._loaded:
            _log.warning("the record lacks an answer of model '%s', so it is asked again", name)
            try:
                models = await self._stack.enter_async_context(Models({name: self._configs[name]}))
            except InputError as error:
                raise ModelError(str(error)) from None
            self._loaded[name] = models.get(name)
        return self._loaded[name]


@dataclass(frozen=True)
class _OnDemand:
    models: RecordedModels
    name: str

    async def complete(self, messages: Sequence[Mapping[str, str]], **options: Any) -> Completion:
        if (answer := await self.models.recall()) is not None:
            return Completion(answer)
        return await (await self.models.load(self.name)).complete(messages, **options)


def _fits(recorded: str, output: str) -> bool:
    """A summary may have cut the middle of the record, or all of it."""
    return output.startswith(recorded.partition("\n[... ")[0])


def patched(text: str, sketch: str, output: str) -> str:
    """The file after the changes that `apply` reported. It is wrong if the report was cut short."""
    old, sketched = split_lines(text), split_lines(sketch)
    new: list[str] = []
    used, lines = 0, output.split("\n")
    for number, line in enumerate(lines):
        if place := _PLACE.fullmatch(line):
            unchanged = old[used : used + max(0, int(place[1]) - 1 - len(new))]
            new, used = new + unchanged, used + len(unchanged)
        elif (gap := _LEFT_OUT.fullmatch(line)) and gap[1] == "+":
            near = lines[max(0, number - _LINES_BESIDE_A_GAP) : number + _LINES_BESIDE_A_GAP + 1]
            new += next(_fillings(sketched, [each[1:] for each in near], int(gap[2])), [])
        elif line.startswith("-"):
            used += int(gap[2]) if gap else 1
        elif line.startswith("+"):
            new.append(next((s for s in sketched if _is_shown_as(s, line[1:])), line[1:]))
        elif line.startswith(" "):
            new += old[used : used + 1]
            used += 1
    return "".join(f"{line}\n" for line in new + old[used:])


def _fillings(sketched: list[str], near: list[str], count: int) -> Iterator[list[str]]:
    """Each stretch of `count` lines of the sketch that lies between the lines near the gap."""
    side = _LINES_BESIDE_A_GAP
    for start in range(side, len(sketched) - count + 1):
        around = sketched[start - side : start] + sketched[start + count : start + count + side]
        if all(map(_is_shown_as, around, near[:side] + near[side + 1 :])):
            yield sketched[start : start + count]


def _is_shown_as(line: str, reported: str) -> bool:
    return line == reported or (reported.endswith("…") and line.startswith(reported[:-1]))
