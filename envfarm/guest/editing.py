"""Replaces text in a file, in one call. It works on bytes, so all else stays as it was."""

import errno
import os

from envfarm.guest.files import open_sized, read_up_to, write_all
from envfarm.guest.protocol import Reply


def edit(path: str, split: int, max_bytes: int, data: bytes) -> Reply:
    """`data` is the old text and then, from `split` on, the new."""
    descriptor, size = open_sized(path, os.O_RDWR)
    try:
        if size > max_bytes:
            raise OSError(errno.EFBIG, "File too large")
        before = read_up_to(descriptor, size, 0)
        write_all(descriptor, after := replace_once(before, data[:split], data[split:]), 0)
        # Overwriting in place is much cheaper than freeing the file's blocks first.
        if len(after) < size:
            os.ftruncate(descriptor, len(after))
    finally:
        os.close(descriptor)
    return {}, b""


def replace_once(data: bytes, old: bytes, new: bytes) -> bytes:
    # The model sees LF line ends, whatever the file has.
    text, wanted = _with_lf(data), _with_lf(old)
    if (start := text.find(wanted)) < 0:
        raise ValueError("`old` is not in the file. Read the file, and copy the text exactly")
    if text.find(wanted, start + 1) >= 0:
        raise ValueError("`old` occurs more than once. Include more of the lines around it")
    end = start + len(wanted)
    if crlf_count := len(data) - len(text):
        start, end = _offset_in(data, text, start), _offset_in(data, text, end)
        if 2 * crlf_count > data.count(b"\n"):
            new = _with_lf(new).replace(b"\n", b"\r\n")
    return data[:start] + new + data[end:]


def _with_lf(data: bytes) -> bytes:
    return data.replace(b"\r\n", b"\n")


def _offset_in(data: bytes, text: bytes, offset: int) -> int:
    """Maps an offset in `text`, which is `data` with LF line ends, back to `data`."""
    rest_of_data = data.split(b"\n", text.count(b"\n", 0, offset))[-1]
    column = offset - (text.rfind(b"\n", 0, offset) + 1)
    return len(data) - len(rest_of_data) + column
