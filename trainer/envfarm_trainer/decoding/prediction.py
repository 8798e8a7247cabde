"""Guesses an answer's next tokens from a text that much of it may repeat. No tensors are here."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Self

from envfarm.inputs import encodable

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_LONGEST_GUESS = 64
# On a CPU a pass with any guess costs about two without, so one with fewer right has missed.
_USEFUL = 4
# How many tokens must match before a guess is made. Each miss doubles it.
_LEAST_MATCH, _LONGEST_MATCH = 3, 32
# A shorter match may be chance, and says nothing of how far the answer has got.
_TRUSTED_MATCH = 8


class Prediction:
    """Follows one answer through the text, and finds its place again when they part."""

    def __init__(self, tokens: Iterable[int]) -> None:
        self._text = _spelled(tokens)
        self._place = self._trusted_place = 0
        self._match = 0
        """How many of the answer's last tokens the text has just before `_place`."""
        self._needed = _LEAST_MATCH
        self._heard = self._guessed = 0

    @classmethod
    def of(
        cls, text: str, prompt: list[int], tokenizer: "PreTrainedTokenizerBase", vocabulary: int
    ) -> Self:
        """The prompt is searched too, as that is where an edit's new lines are."""
        tokens = tokenizer.encode(encodable(text), add_special_tokens=False)
        # A tokenizer may have tokens that its model lacks, and one would fail the whole batch.
        return cls([token for token in tokens if token < vocabulary] + prompt)

    def guess(self, answer: list[int], most: int) -> list[int]:
        """Takes the answer so far, after each pass. The longer the match, the longer the guess."""
        new, self._heard = answer[self._heard :], len(answer)
        if self._guessed:
            is_useful = len(new) > min(self._guessed, _USEFUL)
            self._needed = _LEAST_MATCH if is_useful else min(2 * self._needed, _LONGEST_MATCH)
        self._follow(new)
        self._search(_spelled(answer[-_LONGEST_MATCH:]))
        size = min(4 * self._match, _LONGEST_GUESS, most) if self._match >= self._needed else 0
        guess = self._text[self._place : self._place + size]
        self._guessed = len(guess)
        return [*map(ord, guess)]

    def _follow(self, tokens: list[int]) -> None:
        for token in tokens:
            if not self._text.startswith(chr(token), self._place):
                self._match = 0
                continue
            self._place, self._match = self._place + 1, self._match + 1
            if self._match >= _TRUSTED_MATCH:
                self._trusted_place = self._place

    def _search(self, ending: str) -> None:
        """Moves only for a longer match: to the next one on, or else to the nearest one back."""
        for size in range(self._match + 1, len(ending) + 1):
            wanted = ending[-size:]
            start = self._text.find(wanted, max(self._trusted_place - size, 0))
            if start < 0 and (start := self._text.rfind(wanted, 0, self._trusted_place)) < 0:
                return
            self._place, self._match = start + size, size


def _spelled(tokens: Iterable[int]) -> str:
    """A character for each token, so that `str.find` does the searching and no index is needed."""
    return "".join(map(chr, tokens))
