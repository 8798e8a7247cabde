"""Fits quoted text into a number of bytes, so that no piece can crowd a smaller one out."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from envfarm_graders.rubric.quoting import MARGIN, quote

_LEAST_SHARE = 200
_CUT = "[the middle is cut]\n"


@dataclass(frozen=True)
class Piece:
    title: str
    """Ours, and short. It is not quoted."""
    text: str
    favoured: bool = False
    """Kept before the others, if there are too many to show something of each."""


def size(pieces: Iterable[Piece], at_most: int) -> int:
    """The bytes that they take in full. The work is bounded by `at_most`."""
    total = 0
    for piece in pieces:
        total += len(_whole(piece, at_most - total))
        if total >= at_most:
            return at_most
    return total


def shares(needs: Sequence[int], room: int) -> list[int]:
    """Equal shares, except that what one does not need goes to the others."""
    given = [0] * len(needs)
    for served, index in enumerate(sorted(range(len(needs)), key=needs.__getitem__)):
        given[index] = min(needs[index], room // (len(needs) - served))
        room -= given[index]
    return given


def fit(pieces: Sequence[Piece], room: int) -> list[str]:
    """Each piece as it is shown: whole, without its middle, or empty. All fit in `room` bytes."""
    if size(pieces, room + 1) <= room:
        return [_whole(piece, room).decode() for piece in pieces]
    by_size = sorted(range(len(pieces)), key=lambda index: len(pieces[index].text))
    kept = set(sorted(by_size, key=lambda i: not pieces[i].favoured)[: room // _LEAST_SHARE])
    shown = [""] * len(pieces)
    for served, index in enumerate(filter(kept.__contains__, by_size)):
        share = room // (len(kept) - served)
        whole = _whole(pieces[index], share)
        shown[index] = whole.decode() if len(whole) <= share else _ends(whole, share)
        room -= len(shown[index].encode())
    return shown


def _whole(piece: Piece, room: int) -> bytes:
    """Of a text that cannot fit, a middle that would be cut anyway is left out at once."""
    text = piece.text
    if len(text) > 2 * (room + 1):
        text = text[: room + 1] + text[-room - 1 :]
    return f"{piece.title}\n{quote(text)}".encode()


def _ends(whole: bytes, share: int) -> str:
    half = (share - len(f"\n{_CUT}{MARGIN}")) // 2
    head, tail = (part.decode(errors="ignore") for part in (whole[:half], whole[-half:]))
    return f"{head}\n{_CUT}{MARGIN}{tail}"
