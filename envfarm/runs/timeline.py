"""The rows of `timeline.jsonl`: what a run was doing, every few seconds."""

from pydantic import BaseModel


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
