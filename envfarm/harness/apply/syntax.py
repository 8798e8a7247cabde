"""A last check on a merge: a file that parsed must still parse."""

import json
import symtable
import tomllib
import warnings
from collections.abc import Callable
from pathlib import PurePosixPath

from envfarm.harness.apply.refusals import Unsure

# Parsers in C hold the interpreter's lock, and so the event loop, until they are done.
_MOST_BYTES = 256 << 10
_MOST_BRACES = 5000
_MOST_DOTS = 100
_NAME = "<merged>"


def check_syntax(path: str, before: bytes, after: bytes) -> None:
    parser = _PARSERS.get(PurePosixPath(path).suffix.lower())
    if parser is None or max(len(before), len(after)) > _MOST_BYTES:
        return
    if (fault := _fault(parser, after)) and not _fault(parser, before):
        raise Unsure(
            f"the merged file would not parse: {fault[:200]}. Check the sketch's syntax and"
            " indentation, and show more unchanged lines. If you mean it, use edit_file."
        )


def _fault(parser: Callable[[bytes], object], data: bytes) -> str:
    try:
        parser(data)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        return str(error) or "it is nested too deeply"
    return ""


def _python(data: bytes) -> None:
    # Python's time grows with the square of the number of fields in an f-string.
    if data.count(b"{") <= _MOST_BRACES:
        warnings.filterwarnings("ignore", module=_NAME)
        symtable.symtable(data.decode("utf-8-sig", errors="replace"), _NAME, "exec")


def _toml(data: bytes) -> None:
    # tomllib's time grows with the square of a dotted key's length.
    if all(line.count(b".") <= _MOST_DOTS for line in data.split(b"\n")):
        tomllib.loads(data.decode("utf-8-sig"))


_PARSERS: dict[str, Callable[[bytes], object]] = {
    ".py": _python,
    ".pyi": _python,
    ".json": json.loads,
    ".toml": _toml,
}
