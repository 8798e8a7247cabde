"""Records, every few seconds, what the farm holds and which stages have work."""

import asyncio
from collections.abc import Callable

from envfarm.controller.activity import STAGES, Activity
from envfarm.controller.progress import Progress
from envfarm.runs.timeline import Moment
from envfarm.runs.writer import RunWriter

# A short run needs detail, and one of a month must stay small.
_SHORTEST_SECONDS, _LONGEST_SECONDS = 1.0, 60.0
_SHARE_OF_THE_RUN = 1 / 500


async def keep_timeline(
    writer: RunWriter, progress: Progress, activity: Activity, clock: Callable[[], float]
) -> None:
    """Until it is cancelled. `clock` gives the run's seconds, with those before a resume."""
    last, before = clock(), activity.totals()
    while True:
        await asyncio.sleep(min(max(last * _SHARE_OF_THE_RUN, _SHORTEST_SECONDS), _LONGEST_SECONDS))
        now, totals = clock(), activity.totals()
        span = now - last
        moment = Moment(
            seconds=round(now, 3),
            span=round(span, 3),
            stages=[stage.name for stage in progress.stages],
            episodes=writer.episodes,
            jobs={s: round((totals.jobs[s] - before.jobs[s]) / span, 2) for s in STAGES},
            busy={s: round((totals.busy[s] - before.busy[s]) / span, 2) for s in STAGES},
            **progress.census()._asdict(),
        )
        writer.add_moment(moment)
        last, before = now, totals
