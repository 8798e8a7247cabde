"""Replaces text in a file of any size, in one call.

It splices bytes into the file itself, so all other bytes stay, and so do its owner and its links.
"""

import errno
import os
import re
import stat
from bisect import bisect_left
from collections import defaultdict
from contextlib import suppress
from itertools import chain, cycle, repeat
from typing import NamedTuple

from envfarm.guest.files import open_sized, read_up_to, reserve, write_all
from envfarm.guest.protocol import Reply
from envfarm.guest.text import BLOCK_BYTES, Text, with_lf

_MOST_MATCHES = 10
_NOT_ASCII = re.compile(r"[^\0-\x7f]+")


class _Match(NamedTuple):
    offset: int
    """In bytes."""
    exact: str


class _Search:
    """Finds the lines on which `wanted` starts, and the place of the first."""

    def __init__(self, text: Text, wanted: str) -> None:
        self.lines: list[int] = []
        self.first = _Match(0, "")
        self.crlf_lead = 0
        """How many more lines end in CRLF than in LF."""
        # The end of one piece is searched again with the next, as a match may span them.
        exact = plain = ""
        offset, line = text.start, 1
        for piece in text:
            kept = _index_in(exact, plain, done := max(len(plain) - len(wanted) + 1, 0))
            offset, line = (
                offset + len(text.encode(exact[:kept])),
                line + plain.count("\n", 0, done),
            )
            fresh = with_lf(piece.shown)
            self.crlf_lead += 2 * (len(piece.shown) - len(fresh)) - fresh.count("\n")
            exact, plain = exact[kept:] + piece.exact, plain[done:] + fresh
            at = -1
            while (at := plain.find(wanted, at + 1)) >= 0:
                if not self.lines:
                    start, end = _index_in(exact, plain, at), at + len(wanted)
                    found = exact[start : _index_in(exact, plain, end)]
                    self.first = _Match(offset + len(text.encode(exact[:start])), found)
                self.lines.append(line + plain.count("\n", 0, at))
                if len(self.lines) > _MOST_MATCHES:
                    return


def edit(path: str, split: int, max_bytes: int, data: bytes) -> Reply:
    """`data` is the old text and then, from `split` on, the new.

    Replies with the lines on which the old text starts. The file changes if there is exactly one.
    """
    old, new = data[:split].decode(), data[split:].decode()
    descriptor, size = open_sized(path, os.O_RDWR)
    try:
        if size > max_bytes:
            raise OSError(errno.EFBIG, f"Too large to edit, at over {max_bytes >> 20} MiB")
        text = Text(descriptor, size)
        search = _Search(text, with_lf(old))
        if len(search.lines) == 1:
            offset, found = search.first
            usual = "\r\n" if search.crlf_lead > 0 else "\n"
            after = text.encode(_replacement(found, old, new, usual, text.is_latin_1))
            _splice(descriptor, text.size, offset, len(text.encode(found)), after)
    finally:
        os.close(descriptor)
    return {"lines": search.lines[:_MOST_MATCHES], "more": len(search.lines) > _MOST_MATCHES}, b""


def _replacement(found: str, old: str, new: str, usual: str, is_latin_1: bool) -> str:
    """`new` in the file's style. What it repeats of `old`, at either end, stays as it was found."""
    if is_latin_1:
        new_exact = _as_strays(new)
    elif found == old and usual == "\n":
        return new
    else:
        new_exact = _with_strays_of(found, old, new)
    if with_lf(old) == with_lf(new):
        return new_exact
    head = tail = 0
    if "\r" not in old + new:
        head = _shared_start(old, new)
        tail = _shared_start(old[head:][::-1], new[head:][::-1])
    old = with_lf(old)
    start, end = _index_in(found, old, head), _index_in(found, old, len(old) - tail)
    changed = _with_line_ends(new_exact[head : len(new) - tail], found[start:end], usual)
    return found[:start] + changed + found[end:]


def _shared_start(one: str, other: str) -> int:
    most = min(len(one), len(other))
    return bisect_left(range(most), True, key=lambda n: one[: n + 1] != other[: n + 1])


def _as_strays(new: str) -> str:
    try:
        return new.encode("latin-1").decode("ascii", "surrogateescape")
    except UnicodeEncodeError as error:
        character = new[error.start]
        raise OSError(errno.EILSEQ, f"The file is Latin-1, which has no {character!r}") from None


def _with_strays_of(found: str, old: str, new: str) -> str:
    """What `new` repeats of `old` gets the bytes that it had, which need not be UTF-8."""
    shown, had = with_lf(old), defaultdict(list)
    for run in _NOT_ASCII.finditer(with_lf(found)):
        had[shown[run.start() : run.end()]].append(run[0])
    forms = {text: cycle(exact) for text, exact in had.items()}
    return _NOT_ASCII.sub(lambda run: next(forms[run[0]]) if run[0] in forms else run[0], new)


def _with_line_ends(new: str, replaced: str, usual: str) -> str:
    """Each line ends as the one in its place did, and further lines as most of the file's do."""
    had = ("\r\n" if line.endswith("\r") else "\n" for line in replaced.split("\n")[:-1])
    *lines, last = new.split("\n")
    pairs = zip(lines, chain(had, repeat(usual)), strict=False)
    return "".join(line + ("\n" if line.endswith("\r") else end) for line, end in pairs) + last


def _index_in(exact: str, plain: str, index: int) -> int:
    """Maps an index in `plain`, which is `exact` with LF line ends, back to `exact`."""
    if len(exact) == len(plain):
        return index
    # From the end, as a search asks this of each piece's last few characters.
    to_line_end = exact.rsplit("\n", plain.count("\n", index))[0]
    return to_line_end.rfind("\n") + index - plain.rfind("\n", 0, index)


def _splice(descriptor: int, size: int, start: int, length: int, data: bytes) -> None:
    """Nothing is overwritten until the disk has given all the room that is needed."""
    end, shift = start + length, len(data) - length
    mode = reserve(descriptor, start, size + shift if shift else end).st_mode
    offsets = range(end, size if shift else end, BLOCK_BYTES)
    for offset in reversed(offsets) if shift > 0 else offsets:
        block = read_up_to(descriptor, min(BLOCK_BYTES, size - offset), offset)
        write_all(descriptor, block, offset + shift)
    write_all(descriptor, data, start)
    if shift < 0:
        os.ftruncate(descriptor, size + shift)
    if mode & (stat.S_ISUID | stat.S_ISGID):
        # A user's write clears these.
        with suppress(PermissionError):
            os.fchmod(descriptor, mode)
