"""Pseudo-terminals. The agent's runtime has no termios module."""

import fcntl
import struct

_TCGETS, _TCSETS, _TIOCSWINSZ = 0x5401, 0x5402, 0x5414
# Four words of flags, the line discipline, and the control characters.
_SETTINGS = struct.Struct("4IB19B")
_FIRST_CHARACTER = 5
_IUTF8 = 0x4000


def resize(terminal: int, columns: int, rows: int) -> None:
    fcntl.ioctl(terminal, _TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))


def configure(
    terminal: int,
    size: tuple[int, int],
    flags: list[tuple[int, int, bool]],
    characters: list[tuple[int, int]],
) -> None:
    """A flag is its word, its mask and whether it is on. A character is its index and its code."""
    resize(terminal, *size)
    settings = list(_SETTINGS.unpack(fcntl.ioctl(terminal, _TCGETS, bytes(_SETTINGS.size))))
    settings[0] |= _IUTF8
    for word, mask, is_on in flags:
        settings[word] = settings[word] | mask if is_on else settings[word] & ~mask
    for index, code in characters:
        settings[_FIRST_CHARACTER + index] = code
    fcntl.ioctl(terminal, _TCSETS, _SETTINGS.pack(*settings))
