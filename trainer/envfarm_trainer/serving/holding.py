"""Text that is still being written, let out only as far as nothing later can change it."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import regex

from envfarm_trainer.toolcalls import END_THINK, THINK

# A longer stretch in doubt is looked at again only once it has doubled, so time stays linear.
_ALWAYS_SEARCHED = 256


class UpToStop:
    """Lets out the text before the first stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self.held = ""
        self.is_reached = False

    def add(self, more: str) -> str:
        text = self.held + more
        if found := [place for stop in self._stops if (place := text.find(stop)) >= 0]:
            self.held, self.is_reached = "", True
            return text[: min(found)]
        doubt = _first_doubt(text, self._stops)
        self.held = text[doubt:]
        return text[:doubt]


class Unfolding:
    """Lets out the start of the text and reasoning that `toolcalls.parse` will find in the whole.

    Nothing is let out from the first call on.
    """

    def __init__(self, call_start: str, thinking: bool) -> None:
        self._openings = _openings(call_start)
        self._prose, self._thought = _Stripped(), _Stripped()
        self._is_thinking = self._may_repeat_tag = thinking
        self._behind = ""
        """The end of what has been let out, which patterns look back at."""
        self._held: list[str] = []
        self._held_chars = self._searched_chars = 0

    def add(self, more: str) -> tuple[str, str]:
        """More prose, and more reasoning."""
        self._held.append(more)
        self._held_chars += len(more)
        if self._searched_chars > _ALWAYS_SEARCHED and self._held_chars < 2 * self._searched_chars:
            return "", ""
        rest = self._let_out("".join(self._held))
        self._held, self._held_chars, self._searched_chars = [rest], len(rest), len(rest)
        return self._prose.take(), self._thought.take()

    def _let_out(self, text: str) -> str:
        """Returns what is still in doubt."""
        if self._may_repeat_tag:
            if THINK.startswith(text := text.lstrip()):
                return text
            text, self._may_repeat_tag = text.removeprefix(THINK), False
        while True:
            was_thinking = self._is_thinking
            used = self._think(text) if was_thinking else self._speak(text)
            self._behind, text = (self._behind + text[:used])[-len(END_THINK) :], text[used:]
            if self._is_thinking == was_thinking:
                return text

    def _think(self, text: str) -> int:
        thought, end, _ = text.partition(END_THINK)
        if not end:
            thought = text[: _first_doubt(text, [END_THINK])]
        self._thought.add(thought)
        if end:
            self._thought.start_paragraph()
            self._is_thinking = False
        return len(thought + end)

    def _speak(self, text: str) -> int:
        found = self._openings.search(self._behind + text, len(self._behind), partial=True)
        doubt = found.start() - len(self._behind) if found else len(text)
        self._prose.add(text[:doubt])
        self._is_thinking = text.startswith(THINK, doubt)
        return doubt + len(THINK) * self._is_thinking


class _Stripped:
    """Whitespace counts only once something follows it."""

    def __init__(self) -> None:
        self._ready: list[str] = []
        self._gap: list[str] = []
        self._has_begun = self._has_any = False

    def add(self, text: str) -> None:
        text = text if self._has_begun else text.lstrip()
        if solid := text.rstrip():
            self._ready += [*self._gap, solid]
            self._gap, self._has_begun, self._has_any = [], True, True
        self._gap.append(text[len(solid) :])

    def start_paragraph(self) -> None:
        self._gap, self._has_begun = ["\n\n"] * self._has_any, False

    def take(self) -> str:
        ready, self._ready = self._ready, []
        return "".join(ready)


def _first_doubt(text: str, markers: Sequence[str]) -> int:
    """Where an end of the text begins that may yet become one of the markers."""
    places = range(max(len(text) - max(map(len, markers), default=0), 0), len(text))
    return next((i for i in places if any(m.startswith(text[i:]) for m in markers)), len(text))


@cache
def _openings(call_start: str) -> Any:
    # It can never match in full, as `regex` would prefer that to an earlier partial match.
    return regex.compile(f"(?:{THINK}|{call_start})(?s:.*+.)")
