"""A task with no end: the agent reads logs until a limit stops it."""

from collections.abc import Iterator
from random import Random
from typing import Any

from benchmarks.summary.transcripts import ending, exchange, next_opening, user
from envfarm import Task
from envfarm.episode import ToolCall
from envfarm.harness.file_tools import numbered_lines

_INSTRUCTION = "Watch the logs."
_EVENTS = ("started", "stopped", "slow reply", "cache miss", "disk full", "retrying")
_LOGS = {
    f"{name}.log": "".join(f"{event}\n" for event in Random(name).choices(_EVENTS, k=lines))
    for name, lines in (("web", 40), ("queue", 50), ("mail", 60), ("db", 70))
}


def tasks() -> Iterator[Task]:
    yield Task(
        name="logs",
        instruction=_INSTRUCTION,
        workspace=_LOGS,
        graders=[{"type": "diff", "max_files": 1}],
    )


def transcripts() -> Iterator[dict[str, Any]]:
    random = Random(0)
    opening = user(_INSTRUCTION)
    for _ in range(200):
        *seen, last = (_read(random.choice([*_LOGS])) for _ in range(random.randint(2, 5)))
        summary = f"I got to {last.args['path']}."
        reads = [message for call in seen for message in exchange(call)]
        yield {"messages": [opening, *reads, *ending(last, summary)]}
        opening = next_opening(_INSTRUCTION, summary, last)


def _read(path: str) -> ToolCall:
    listing = numbered_lines(_LOGS[path].encode(), 1, 2000)
    return ToolCall(tool="read_file", args={"path": path}, output=listing)
