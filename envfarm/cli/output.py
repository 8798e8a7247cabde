"""`--json`: stdout holds one JSON value, and all else that would go there goes to stderr."""

import json
import os
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, TextIO

import typer

from envfarm.errors import EnvfarmError, InputError

_FORMAT = 1
_SIGNALLED = 128

AsJson = Annotated[
    bool, typer.Option("--json", help="Print the result as JSON, and all text on stderr.")
]
Fields = dict[str, Any]


@contextmanager
def reporting(as_json: bool) -> Iterator[Fields]:
    """The block fills in the fields. With `--json` they are printed, however it ends."""
    fields: Fields = {}
    if not as_json:
        yield fields
        return
    stdout, error = take_stdout(), None
    try:
        yield fields
    except BaseException as ending:
        error = _error_in(ending)
        raise
    finally:
        print_json(as_printed(fields, error), stdout)


def take_stdout() -> TextIO:
    """For good, and below Python, since children, C code and exit handlers print too."""
    if sys.stdout is None:
        raise InputError("--json: stdout is closed, so the result would be lost")
    sys.stdout.flush()
    own = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    return own


def print_json(value: object, stdout: TextIO) -> None:
    try:
        with stdout:
            print(json.dumps(_finite(value), indent=2), file=stdout)
    except BrokenPipeError:
        raise  # A reader such as `head` has had enough, and typer exits without a word.
    except OSError as error:
        raise EnvfarmError(f"--json: cannot write to stdout: {error.strerror}") from None


def as_printed(fields: Fields, error: str | None = None) -> Fields:
    printed: Fields = _finite({"format": _FORMAT, "error": error} | fields)
    return printed


def _finite(value: object) -> Any:
    return json.loads(json.dumps(value), parse_constant=lambda _: None)


def by_cause(counts: Counter[str]) -> list[Fields]:
    return [{"cause": cause, "episodes": count} for cause, count in counts.most_common()]


def _error_in(ending: BaseException) -> str | None:
    match ending:
        case typer.Exit(exit_code=int(status)) | SystemExit(code=int(status)):
            return "interrupted" if status > _SIGNALLED else None
        case KeyboardInterrupt():
            return "interrupted"
        case EnvfarmError():
            return str(ending)
    return f"{type(ending).__name__}: {ending}"
