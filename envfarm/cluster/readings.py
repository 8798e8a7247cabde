"""Adds up what the hosts report, so that a run shows the same figures as on one."""

import math

from envfarm.cluster.host import Report
from envfarm.cluster.surroundings import LogLine, log_again
from envfarm.controller.activity import STAGES, Activity, Totals
from envfarm.farm.farm import Census

_LINES_REMEMBERED = 10_000


class Readings:
    def __init__(self, activity: Activity) -> None:
        self.census = Census(0, 0, 0, 0, 0)
        self._activity = activity
        self._latest: dict[str, Report] = {}
        self._rates: dict[str, Totals] = {}
        self._said: set[LogLine] = set()

    def add(self, host: str, report: Report) -> None:
        if (before := self._latest.get(host)) and (span := report.seconds - before.seconds) > 0:
            pairs = zip(report.activity, before.activity, strict=True)
            rates = ({s: (now[s] - then[s]) / span for s in STAGES} for now, then in pairs)
            self._rates[host] = Totals(*rates)
        self._latest[host] = report._replace(lines=[])
        if len(self._said) > _LINES_REMEMBERED:
            self._said.clear()
        # Every host has much the same to say.
        log_again([line for line in report.lines if line not in self._said], f"host {host}: ")
        self._said.update(report.lines)

    def forget(self, host: str) -> None:
        self._latest.pop(host, None)
        self._rates.pop(host, None)

    def add_up(self) -> None:
        counts = [report.census for report in self._latest.values()]
        self.census = Census(*(sum(each[n] for each in counts) for n in range(len(self.census))))
        rates = self._rates.values()
        # A stage is idle when it is so on every host, and they do not keep in step.
        busy = {s: 1 - math.prod(max(1 - rate.busy[s], 0) for rate in rates) for s in STAGES}
        jobs = {s: float(sum(rate.jobs[s] for rate in rates)) for s in STAGES}
        self._activity.elsewhere(Totals(busy, jobs))
