"""What a record says of an episode's calls: which to make again, and if one went as before."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest

from envfarm.episode import Episode, Stop, ToolCall
from envfarm.harness.tool import capped
from envfarm.harness.tool_set import BUILT_IN, Submit
from envfarm.harness.toolbox import failed_in_a_plugin
from envfarm.policy.oracle import as_the_oracle_made
from envfarm.policy.protocol import Call

_NOT_RUN = "Error: not run, because the episode has ended."
_CUT = re.compile(r"\n\[\.\.\. ([0-9]{1,9}) characters cut \.\.\.\]\n")
_TIMED_OUT = re.compile(r"\[Timed out after ([0-9]+(?:\.[0-9])?) s, and was killed\.\]\Z")
# Dates and times of day, as ls, date and logs write them, and durations, as test runners do.
_TIME = re.compile(
    r"\b(?:[0-9]{4}-[0-9]{2}-[0-9]{2}[T ]|(?:[A-Z][a-z]{2} {1,2}){1,2}[0-9]{1,2} )?"
    r"[0-9]{1,2}(?::[0-9]{2}){1,2}(?:[.,][0-9]{1,9})?"
    r"|\b(?:[0-9]{1,4}m)?[0-9]{1,6}(?:\.[0-9]{1,9})? ?(?:ms|s|seconds)\b"
)
_SHOWN_CHARS = 80


@dataclass(frozen=True)
class Step:
    turn: int
    call: Call
    recorded: ToolCall
    may_be_cut: bool
    """A summary followed, so the record has only as much of the output as the next context held."""
    met_the_limit: bool
    """The episode's time ran out in this call."""

    @property
    def killed_after(self) -> float | None:
        found = _TIMED_OUT.search(self.recorded.output)
        return float(found[1]) if found else None


@dataclass(frozen=True)
class Difference:
    """The first line on which a call's output is not the recorded one."""

    turn: int
    tool: str
    line: int
    recorded: str | None
    replayed: str | None
    """None past the end of the output."""
    is_in_times_only: bool


def steps_of(episode: Episode, is_an_authors: bool) -> Iterator[Step]:
    """The calls that a tool carried out. Only an author's get more rights than a model has."""
    turns, last = episode.turns, _last_made(episode)
    for number, turn in enumerate(turns):
        may_be_cut = any(later.is_summary for later in turns[number + 1 : number + 2])
        calls = [Call(each.tool, each.args) for each in turn.tool_calls]
        made = as_the_oracle_made(calls) if is_an_authors else calls
        for call, recorded in zip(made, turn.tool_calls, strict=True):
            if _has_run(recorded, may_be_cut):
                is_last = last is not None and recorded is last[1]
                met_the_limit = is_last and episode.stop is Stop.TIME_LIMIT
                yield Step(number, call, recorded, may_be_cut, met_the_limit)


def _has_run(call: ToolCall, may_be_cut: bool) -> bool:
    """A built-in tool that fails changes nothing, but a plugin may have."""
    if not call.failed or failed_in_a_plugin(call):
        return call.tool != Submit.name
    # With the message gone, the toolbox must refuse again what it refused. A call that was
    # malformed could pass, but that has no arguments.
    is_unclear = may_be_cut and (not call.output or bool(_CUT.search(call.output[:200])))
    return is_unclear and call.tool not in BUILT_IN and bool(call.args)


def _last_made(episode: Episode) -> tuple[int, ToolCall] | None:
    numbered = ((n, call) for n, turn in enumerate(episode.turns) for call in turn.tool_calls)
    made = [(n, call) for n, call in numbered if not (call.failed and call.output == _NOT_RUN)]
    return made[-1] if made else None


def loss_of(episode: Episode) -> tuple[int, str] | None:
    """The turn in which the guest was found wrecked, and how. None if it outlived its calls."""
    if episode.stop is not Stop.GUEST_LOST or not (last := _last_made(episode)):
        return None
    turn, call = last
    cause = call.output.removeprefix("Error: ").removesuffix(".")
    return (turn, cause) if call.failed and episode.forfeit in (None, cause) else None


def compare(step: Step, replayed: ToolCall) -> Difference | None:
    old, new = step.recorded.output, replayed.output
    if old != new and step.may_be_cut and step.recorded.failed == replayed.failed:
        new = _cut_like(old, new)
    if old == new:
        return None
    lines = enumerate(zip_longest(old.split("\n"), new.split("\n")), 1)
    unlike = [(number, then, now) for number, (then, now) in lines if then != now]
    real = [line for line in unlike if _timeless(line[1]) != _timeless(line[2])]
    number, then, now = (real or unlike)[0]
    columns = enumerate(zip_longest(then or "", now or ""))
    start = max(0, next((at for at, (a, b) in columns if a != b), 0) - _SHOWN_CHARS // 2)
    then, now = (line and _excerpt(line, start) for line in (then, now))
    return Difference(step.turn, step.call.tool, number, then, now, is_in_times_only=not real)


def _cut_like(recorded: str, output: str) -> str:
    if not recorded:
        return ""
    # A summary's cut is in the middle, where the output may have had one already.
    for cut in _CUT.finditer(recorded):
        if cut.start() == (kept := len(recorded) - len(cut[0])) // 2:
            return capped(output, kept) if kept else output
    return output


def _timeless(line: str | None) -> str | None:
    return line and _TIME.sub("\0", line)


def _excerpt(line: str, start: int) -> str:
    end = start + _SHOWN_CHARS
    return "…" * bool(start) + line[start:end] + "…" * (len(line) > end)
