"""Self-summary: what the policy is asked near its context limit, and how the next context opens."""

from collections.abc import Iterator, Sequence

from envfarm.episode import ToolCall
from envfarm.harness.tool import capped

SUMMARY_REQUEST = (
    "Your context is almost full. Write a summary for yourself, and call no tool. You will go on"
    " with only the task, this summary and the output of your last calls. Say what you found, what"
    " you changed and what is left, with exact names and values."
)
_SHORTEST_CHARS = 32


def handovers(
    instruction: str, summary: str, calls: Sequence[ToolCall]
) -> Iterator[tuple[str, list[ToolCall]]]:
    """Ever shorter openings for the next context, each with the calls as it shows them.

    Output is cut first, as it can be had again. The summary is cut only once no output is left.
    """
    chars = max((len(call.output) for call in calls), default=0)
    while calls:
        shown = [call.model_copy(update={"output": capped(call.output, chars)}) for call in calls]
        yield _opening(instruction, summary, shown), shown
        if (chars := chars * 2 // 3) < _SHORTEST_CHARS:
            break
    unseen = [call.model_copy(update={"output": ""}) for call in calls]
    chars = len(summary)
    while chars >= _SHORTEST_CHARS or chars == len(summary):
        yield _opening(instruction, capped(summary, chars), []), unseen
        chars = chars * 2 // 3 - 1
    yield instruction, unseen


def _opening(instruction: str, summary: str, calls: Sequence[ToolCall]) -> str:
    parts = [instruction, f"Your summary of your work so far:\n{summary}"]
    parts += [f"The output of your last {call.tool[:64]} call:\n{call.output}" for call in calls]
    return "\n\n".join(parts)
