"""The output of a verb of `envfarm weights` appears whole or not at all, and replaces nothing."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from envfarm.errors import EnvfarmError, InputError
from envfarm.inputs import unreadable
from envfarm.runs.disk import flush


def check_free(out: Path) -> None:
    if os.path.lexists(out):
        raise InputError(f"{out}: already exists; choose another --out")


@contextmanager
def creating(out: Path) -> Iterator[Path]:
    """A path to make a file or a folder at, which becomes `out` if the block succeeds."""
    out.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=out.parent, prefix=".partial-") as scratch:
        yield (partial := Path(scratch, "out"))
        flush(Path(scratch).rglob("*"))
        # A rename would replace what has appeared meanwhile, and these fail on it.
        if partial.is_dir():
            out.mkdir()
        else:
            out.touch(exist_ok=False)
        partial.rename(out)


@contextmanager
def explaining(out: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO):
            raise EnvfarmError(f"cannot make {out}: {error.strerror}") from None
        is_ours = error.filename is None or ".partial-" in str(error.filename)
        raise unreadable(out if is_ours else error.filename, error) from None
