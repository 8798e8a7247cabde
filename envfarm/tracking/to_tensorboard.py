"""TensorBoard's event files, in the run's `tensorboard/`. Each resume adds one."""

import shlex
import time
from pathlib import Path

from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from envfarm.config.tracking import Tracking
from envfarm.runs.rows import Phase
from envfarm.tracking.points import Point, position
from envfarm.tracking.sink import Run


class Sink:
    def __init__(self, settings: Tracking) -> None:
        self._writer: EventFileWriter | None = None

    def log_in(self) -> None:
        pass

    def open(self, run: Run) -> tuple[int, str]:
        self._folder, self._suffix = run.path / "tensorboard", f".{run.id}"
        files = self._folder.glob(f"events.out.tfevents.*{self._suffix}")
        start = max(map(_end_of, files), default=0)
        return start, f"tensorboard --logdir {shlex.quote(str(self._folder))}"

    def send(self, point: Point) -> None:
        if self._writer is None:
            self._writer = EventFileWriter(str(self._folder), filename_suffix=self._suffix)
        values = [Summary.Value(tag=k, simple_value=v) for k, v in point.metrics.items()]
        # One event, so that a kill leaves all of a point or none.
        event = Event(wall_time=time.time(), step=point.step, summary=Summary(value=values))
        self._writer.add_event(event)
        self._writer.flush()

    def close(self, has_failed: bool) -> None:
        if self._writer:
            self._writer.close()


def _end_of(file: Path) -> int:
    end = 0
    for event in LegacyEventFileLoader(str(file)).Load():
        for value in event.summary.value[:1]:
            end = position(Phase(value.tag.partition("/")[0]), event.step) + 1
    return end
