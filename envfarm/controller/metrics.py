"""What Prometheus sees of a run. This is imported only for a run that asks for it."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import TypeVar

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from envfarm.controller.site import Running
from envfarm.runs.rows import Phase
from envfarm.tracking.exporter import exporting
from envfarm.tracking.tally import Tally

Family = TypeVar("Family", CounterMetricFamily, GaugeMetricFamily)


async def export(running: Running) -> None:
    """Until the run's stack closes."""
    config = running.plan.config
    phases = [Phase.TRAIN if config.train else Phase.EVAL] + [Phase.HELDOUT] * bool(config.heldout)
    tally = Tally(phases)
    running.writer.on_episodes.append(tally.add_episodes)
    running.writer.on_step.append(tally.add_step)
    await running.stack.enter_async_context(exporting(config.tracking, [tally, _Present(running)]))


class _Present(Collector):
    """Read at each scrape. No series is of one host or one copy of a pool, as those come and go."""

    def __init__(self, running: Running) -> None:
        self._progress = running.progress
        self._activity = running.activity
        cluster = running.plan.config.cluster
        self._pools = [pool.name for pool in cluster.pools] if cluster else []

    def collect(self) -> Iterator[Metric]:
        states = self._progress.census()._asdict()
        charged = states.pop("memory_mib") << 20
        yield GaugeMetricFamily("envfarm_vm_memory_bytes", "Charged to the budget.", charged)
        yield _by("state", states, GaugeMetricFamily, "vms", "Open VMs.")
        busy = {str(stage): seconds for stage, seconds in self._activity.totals().busy.items()}
        yield _by("stage", busy, CounterMetricFamily, "busy_seconds", "Time with work to do.")
        yield from self._of_the_cluster()

    def _of_the_cluster(self) -> Iterator[Metric]:
        if not self._progress.cluster:
            return
        now = self._progress.cluster()
        hosts = {"working": now.hosts, "draining": now.draining}
        yield _by("state", hosts, GaugeMetricFamily, "hosts", "Hosts in the run.")
        yield CounterMetricFamily("envfarm_hosts_lost", "Died or fell silent.", now.hosts_lost)
        groups = {"running": now.running, "waiting": now.waiting}
        yield _by("state", groups, GaugeMetricFamily, "groups", "Groups under way.")
        yield CounterMetricFamily("envfarm_group_reruns", "After a loss.", now.run_again)
        versions: dict[str, list[int]] = defaultdict(list, {name: [] for name in self._pools})
        for copy, version in now.pools.items():
            # A copy is named NAME~NUMBER#START.
            versions[re.split("[~#]", copy)[0]].append(version)
        copies = {name: len(found) for name, found in versions.items()}
        yield _by("pool", copies, GaugeMetricFamily, "pool_copies", "Copies that are up.")
        oldest = {name: min(found) for name, found in versions.items() if found}
        yield _by("pool", oldest, GaugeMetricFamily, "pool_version", "Of its oldest copy.")


def _by(
    label: str, values: Mapping[str, float], kind: type[Family], name: str, meaning: str
) -> Family:
    family = kind(f"envfarm_{name}", meaning, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family
