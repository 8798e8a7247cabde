"""Why a sketch was not merged, and the bound on the work of finding out."""

from envfarm.harness.tool import ToolError

_MOST_STEPS = 3_000_000


class Refusal(ToolError):
    """Says what is wrong with the call, and what to send instead."""


class Unsure(Refusal):
    """The sketch has no one clear reading. An apply model may still find the right one."""


class Budget:
    """Counts steps of about a microsecond, and not time, so that load never changes a result."""

    def __init__(self) -> None:
        self._left = _MOST_STEPS

    def spend(self, steps: int) -> None:
        self._left -= steps
        if self._left < 0:
            raise Refusal(
                "the sketch could fit in too many places. Send fewer changes at a time, each"
                " between lines that are rare in the file, or use edit_file."
            )


def cite(line: str) -> str:
    text = line.strip()
    return repr(text if len(text) <= 60 else f"{text[:60]}…")
