"""Lets an actor do what the controller's own process would: read its variables, and log."""

import logging
import os
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self

REPORT_SECONDS = 2.0
_MOST_LINES = 200

LogLine = tuple[str, int, str]


@dataclass(frozen=True)
class Surroundings:
    """It may hold keys, so it goes only to an actor's method: Ray stores a constructor's."""

    variables: dict[str, str] = field(default_factory=dict, repr=False)
    folder: str | None = None

    @classmethod
    def whole(cls) -> Self:
        """For an actor on the controller's own machine."""
        variables = {k: v for k, v in os.environ.items() if not k.startswith("RAY_")}
        return cls(variables, os.getcwd())

    @classmethod
    def only(cls, name: str | None) -> Self:
        return cls({name: os.environ[name]} if name and name in os.environ else {})

    def enter(self) -> None:
        if self.folder:
            os.chdir(self.folder)
            # Ray holds an actor that reserves no CPU to one thread.
            os.environ.pop("OMP_NUM_THREADS", None)
        os.environ.update(self.variables)


class LogTap(logging.Handler):
    """Keeps an actor's log lines until the controller asks for them."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: deque[LogLine] = deque(maxlen=_MOST_LINES)
        logging.getLogger("envfarm").addHandler(self)
        logging.getLogger("envfarm").setLevel(logging.INFO)

    def emit(self, record: logging.LogRecord) -> None:
        self._lines.append((record.name, record.levelno, record.getMessage()))

    def take(self) -> list[LogLine]:
        return [self._lines.popleft() for _ in range(len(self._lines))]


def log_again(lines: Iterable[LogLine], prefix: str = "") -> None:
    for name, level, message in lines:
        logging.getLogger(name).log(level, "%s%s", prefix, message)
