"""Progress on stderr: live bars on a terminal, plain lines in a log or a notebook.

Both are drawn by their own thread, so they go on while the event loop is busy.
"""

import logging
import sys
import threading
import time
from contextvars import ContextVar
from typing import Self

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from envfarm.cli.text import counted, duration, printable
from envfarm.controller.progress import Progress, Stage

_HEARTBEAT_SECONDS = 5

_own: ContextVar["Display"] = ContextVar("the display of the run that this code works for")


class Display(logging.Handler):
    def __init__(self, progress: Progress) -> None:
        super().__init__()
        self._progress = progress
        self._console = Console(stderr=True, soft_wrap=True)
        self._started = self._last_line = time.monotonic()
        self._stopped = threading.Event()
        self._passing_width = 0
        self._live = Live(console=self._console, get_renderable=self._bars, transient=True)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def __enter__(self) -> Self:
        logger = logging.getLogger("envfarm")
        logger.setLevel(logging.INFO)
        logger.addHandler(self)
        self._token = _own.set(self)
        if self._console.is_interactive:
            self._live.start()
        else:
            threading.Thread(target=self._beat, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        logging.getLogger("envfarm").removeHandler(self)
        self._stopped.set()
        self._live.stop()
        _own.reset(self._token)
        if self._passing_width:
            self._overwrite("", is_passing=True)

    def emit(self, record: logging.LogRecord) -> None:
        if _own.get(self) is self:
            self._line(record.getMessage(), "yellow" if record.levelno >= logging.WARNING else "")

    def _line(self, message: str, style: str = "", is_passing: bool = False) -> None:
        self._last_line = time.monotonic()
        stamp = (f"[{duration(self.seconds)}] ", "dim")
        line = Text.assemble(stamp, (printable(message[:1000]), style))
        if self._console.is_jupyter:
            self._overwrite(line.plain, is_passing)
        else:
            self._console.print(line)

    def _overwrite(self, line: str, is_passing: bool) -> None:
        """In a notebook, rich would make a block of HTML of each line, and hours would fill it."""
        sys.stderr.write(line.ljust(self._passing_width) + ("\r" if is_passing else "\n"))
        sys.stderr.flush()
        self._passing_width = len(line) if is_passing else 0

    def _beat(self) -> None:
        while not self._stopped.wait(0.5):
            if time.monotonic() - self._last_line >= _HEARTBEAT_SECONDS:
                parts = [f"{s.name} {_counts(s)}".strip() for s in self._progress.stages]
                self._line("; ".join([*(parts or ["working"]), *self._vms()]), is_passing=True)

    def _bars(self) -> Table:
        table = Table.grid(padding=(0, 1))
        for stage in self._progress.stages:
            bar = ProgressBar(total=stage.total, completed=stage.done, width=24)
            table.add_row(Text(stage.name), bar, Text(_counts(stage)))
        table.add_row(Text(", ".join([duration(self.seconds), *self._vms()]), "dim"))
        return table

    def _vms(self) -> list[str]:
        census = self._progress.census()
        count = census.running + census.parked + census.hibernated
        on_disk = f" ({census.hibernated} hibernated)" if census.hibernated else ""
        return [f"{counted(count, 'VM')} open{on_disk}"] if count else []


def _counts(stage: Stage) -> str:
    count = f"{stage.done}/{stage.total}" if stage.total else ""
    return ", ".join(part for part in (count, stage.detail) if part)
