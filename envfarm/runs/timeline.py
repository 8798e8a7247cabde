"""The rows of `timeline.jsonl`: what a run was doing, every few seconds."""

from pathlib import Path

from pydantic import BaseModel

from envfarm.inputs import validate
from envfarm.runs import rows


class Moment(BaseModel):
    seconds: float
    """Since the run began, without the time between a kill and its resume."""
    span: float
    """The seconds up to then that `jobs` and `busy` cover."""
    stages: list[str]
    """What the progress display showed, such as `mid-training`."""
    episodes: int
    jobs: dict[str, float]
    """The mean number of jobs, queued or running, of the sampler, farm, graders and trainer."""
    busy: dict[str, float]
    """The share of the span in which each had any."""
    running: int
    parked: int
    hibernated: int
    spare: int
    memory_mib: int


def read_timeline(run: Path) -> list[Moment]:
    """In order of time. Empty for a run that kept none."""
    moments: list[Moment] = []
    if (run / rows.TIMELINE).exists():
        for place, row in rows.read_rows(run / rows.TIMELINE):
            moment = validate(Moment, row, place)
            # A resume goes on from the last note in `run.json`, which may be a little earlier.
            while moments and moments[-1].seconds >= moment.seconds:
                moments.pop()
            moments.append(moment)
    return moments
