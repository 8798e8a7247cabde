"""An episode's turns by context."""

from collections.abc import Iterator, Sequence

from envfarm.episode import Context, Episode, ToolCall, Turn
from envfarm.harness.summary import SUMMARY_REQUEST, handovers


def by_context(episode: Episode) -> Iterator[tuple[Context, list[tuple[int, Turn]]]]:
    """Each turn comes with its place in the episode."""
    turns = list(enumerate(episode.turns))
    ends = [*(context.first_turn for context in episode.contexts[1:]), len(turns)]
    for context, end in zip(episode.contexts, ends, strict=True):
        yield context, turns[context.first_turn : end]


def rebuilt(instruction: str, turns: Sequence[Turn], request: str | None) -> list[Context]:
    """For a run that recorded none, as the harness would open them. They lack system and tools."""
    openings = {0: instruction}
    for number in range(2, len(turns)):
        if (summary := turns[number - 1]).is_summary:
            notes, calls = summary.text or summary.reasoning, turns[number - 2].tool_calls
            openings[number], _ = next(handovers(instruction, notes, calls))
    return [
        Context(
            first_turn=number,
            opening=[{"role": "user", "content": opening}],
            summary_request=request or SUMMARY_REQUEST,
        )
        for number, opening in openings.items()
    ]


def is_a_call(call: ToolCall) -> bool:
    """Older runs do not mark what was malformed, but most of that names no tool."""
    return bool(call.tool) and not call.malformed


def call_id(turn: int, place: int) -> str:
    """Nine letters and digits, which Mistral's templates insist on."""
    return f"t{turn:04}c{place:03}"
