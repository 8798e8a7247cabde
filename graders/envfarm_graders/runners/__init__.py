"""Programs that run inside a grading VM, as standby programs of its snapshot."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.resources import files

from envfarm.errors import GraderError
from envfarm.farm.vm import ExecResult, StandbyError

_TAIL_CHARS = 4000
_SIBLING = re.compile(rf"^from {re.escape(__name__)}\.(\w+) import [\w, ]+$", re.MULTILINE)


@cache
def standby_command(name: str) -> tuple[str, ...]:
    return "env", "PYTHONHASHSEED=0", "python3", "-B", "-c", _source(name)


def _source(name: str) -> str:
    """The guest lacks this package, so an import from it is replaced by the module's text."""
    text = files(__name__).joinpath(f"{name}.py").read_text(encoding="utf-8")
    return _SIBLING.sub(lambda match: _source(match[1]), text)


@contextmanager
def needing(programs: str) -> Iterator[None]:
    """Around a VM with a runner. No submission is to blame for an image that cannot start it."""
    try:
        yield
    except StandbyError as error:
        problem = f"the task's image cannot start the runner, which needs {programs}"
        raise GraderError(f"{problem}: {error.last_words}") from None


def output_tail(result: ExecResult) -> str:
    return result.stderr.decode(errors="replace").strip()[-_TAIL_CHARS:]
