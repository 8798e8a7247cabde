"""What a judge may see of an attempt: what the policy did, and never what it said.

If the judge read a policy's reasoning or its account of the work, training would teach the policy
to write for the judge, and an honest admission would cost it reward.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, Self

from envfarm.episode import Episode, ToolCall
from envfarm.harness.toolbox import Submit, arguments_used
from envfarm.task import Task
from envfarm_graders.rubric.changes import changes_of
from envfarm_graders.rubric.fitting import Piece, fit, shares, size

_FRAME_BYTES = 160
_WORTH_SPARING_CHARS = 200
_LONGEST_PATH = 256


@dataclass(frozen=True)
class Shown:
    text: str
    cut: bool
    """Some of what the policy wrote is missing. Tool outputs do not count."""


@dataclass(frozen=True)
class Evidence:
    files: tuple[Piece, ...]
    calls: tuple[Piece, ...]
    outputs: tuple[Piece, ...]
    complete: bool
    turns: tuple[int, ...] = ()
    """The turn that each call was made in."""

    @classmethod
    def of(cls, task: Task, episode: Episode, *, tool_calls: bool) -> Self:
        changes = changes_of(task.workspace, episode.submission)
        turns = episode.turns_in_time if tool_calls else ()
        made = [(n, call) for n, turn in turns for call in filter(_is_action, turn.tool_calls)]
        calls = list(enumerate((call for _, call in made), 1))
        in_diff = {c.path: f.data for c in changes if (f := episode.submission[c.path])}
        return cls(
            tuple(Piece("### Changed file", c.text, favoured=c.existed) for c in changes),
            tuple(Piece(f"### Call {n}: {c.tool}", _arguments(c, in_diff)) for n, c in calls),
            tuple(Piece(f"### Output of call {n}", _output(c)) for n, c in calls),
            complete=all(change.complete for change in changes),
            turns=tuple(turn for turn, _ in made),
        )

    def size(self, at_most: int) -> int:
        return _FRAME_BYTES + size(chain(self.files, self.calls, self.outputs), at_most)

    def show(self, room: int) -> Shown:
        """The diff and the calls share `room` bytes. Outputs get what they leave."""
        room = max(room - _FRAME_BYTES, 0)
        needs = [size(self.files, room + 1), size(self.calls, room + 1)]
        for_files, for_calls = shares(needs, room)
        files, calls = fit(self.files, for_files), fit(self.calls, for_calls)
        outputs = fit(self.outputs, room - for_files - for_calls)
        text = "## Changes\n" + ("".join(files) + _left_out(files, "files") or "None.\n")
        if calls:
            text += "## Tool calls\n" + "".join(chain(*zip(calls, outputs, strict=True)))
            text += _left_out(calls, "calls") + _left_out(outputs, "outputs")
        return Shown(text, cut=sum(needs) > room or not self.complete)


def _left_out(shown: Sequence[str], noun: str) -> str:
    return f"[{shown.count('')} more {noun} are cut]\n" if "" in shown else ""


def _is_action(call: ToolCall) -> bool:
    """A call to no real tool, or one that did not parse, did nothing and may hold any prose."""
    is_our_submit = call.tool == Submit.name and call.answered_by == "harness"
    return not is_our_submit and arguments_used(call) is not None


def _known(call: ToolCall) -> dict[str, Any]:
    return arguments_used(call) or {}


def _arguments(call: ToolCall, in_diff: Mapping[str, bytes]) -> str:
    arguments = _known(call)
    if _repeats_the_diff(arguments, in_diff):
        arguments["content"] = "(the file as it was submitted)"
    return "\n".join(
        f"{key}: {value if isinstance(value, str) else json.dumps(value)}"
        for key, value in arguments.items()
    )


def _repeats_the_diff(arguments: Mapping[str, Any], in_diff: Mapping[str, bytes]) -> bool:
    path, content = arguments.get("path"), arguments.get("content")
    if not (isinstance(path, str) and isinstance(content, str)):
        return False
    if len(content) <= _WORTH_SPARING_CHARS:
        return False
    # The path may start with the workspace, wherever that is.
    endings = (path[slash.end() :] for slash in re.finditer("^|/", path[:_LONGEST_PATH]))
    return content.encode(errors="replace") in map(in_diff.get, endings)


def _output(call: ToolCall) -> str:
    if call.answered_by is None:
        return "(None came back, so the call may not have run.)"
    if call.answered_by == "agent":
        return f"(As the agent program reported it, unchecked:)\n{call.output}"
    # The refusal of an unknown argument quotes its name.
    if call.failed and len(_known(call)) < sum(v is not None for v in call.args.values()):
        return "Error: the call failed."
    return call.output
