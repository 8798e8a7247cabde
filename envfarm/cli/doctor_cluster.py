"""`envfarm doctor --cluster`. Nodes that are alike share a row, and so do faults."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from envfarm.cli.display import Display
from envfarm.cli.interrupts import run_until_signal
from envfarm.cli.output import Fields
from envfarm.cli.text import columns, counted, printable
from envfarm.cluster import require_ray
from envfarm.cluster.doctor.report import Capacity, NodeReport
from envfarm.config import RunConfig
from envfarm.controller.progress import Progress
from envfarm.errors import InputError
from envfarm.farm.backends.choice import check_backend
from envfarm.farm.checkup import Finding, Verdict
from envfarm.formats.config_file import Override, load_config, overrides_from

_HEADINGS = ("", "nodes", "CPUs", "GPUs", "memory GiB", "disk GiB", "clock s", "type", "backend")
_MOST_ROWS = 15
_MOST_NAMES = 3
_MOST_DETAIL_CHARS = 300


def check_cluster(
    address: str, backend: str, assignments: Sequence[str], seconds: float, fields: Fields
) -> int:
    """The exit status."""
    config = _settings(address, backend, assignments)
    require_ray()
    from envfarm.cluster.doctor.survey import survey

    progress = Progress()
    reports: list[NodeReport] = []

    async def check() -> None:
        reports.extend(await survey(config, seconds, progress))

    with Display(progress):
        if status := run_until_signal(check()):
            return status
    print(render(reports))
    has_hosts = any(each.boot for each in reports)
    passed = has_hosts and all(each.verdict is not Verdict.FAIL for each in reports)
    fields |= {"passed": passed, "nodes": list(map(_as_json, reports))}
    return int(not passed)


def _settings(address: str, backend: str, assignments: Sequence[str]) -> RunConfig:
    flags = {"--cluster": ("cluster.address", address), "--backend": ("farm.backend", backend)}
    overrides = overrides_from(flags, assignments)
    for override in overrides:
        if not override.key.startswith(("cluster.", "farm.")):
            raise InputError(f"--set: {override.key}: doctor takes keys of [cluster] and [farm]")
    unused = [Override("doctor", "tasks", "-"), Override("doctor", "policy", "noop")]
    config = load_config(RunConfig, None, unused + overrides)
    check_backend(config.farm.backend)
    return config


def render(reports: Sequence[NodeReport]) -> str:
    kinds: dict[object, list[NodeReport]] = defaultdict(list)
    faults: dict[object, list[tuple[str, Finding]]] = defaultdict(list)
    for report in sorted(reports, key=lambda each: each.name):
        kinds[report.verdict, report.is_host, report.gpus, report.boot].append(report)
        for finding in report.findings:
            if finding.verdict is not Verdict.OK:
                # Nodes with one fault differ in its sizes, ids and addresses.
                kind = finding.verdict, finding.subject, re.sub(r"\w*\d\w*", "", finding.detail)
                faults[kind].append((report.name, finding))
    alike = sorted(kinds.values(), key=lambda each: (_urgency(each[0].verdict), -len(each)))
    shared = sorted(faults.values(), key=lambda each: (_urgency(each[0][1].verdict), -len(each)))
    parts = [
        columns([_HEADINGS, *map(_row, alike[:_MOST_ROWS])]) + _left_out(alike),
        "\n".join(map(_fault, shared[:_MOST_ROWS])) + _left_out(shared),
        _totals(reports),
    ]
    return "\n\n".join(filter(None, parts))


def _urgency(verdict: Verdict) -> int:
    return -list(Verdict).index(verdict)


def _row(nodes: Sequence[NodeReport]) -> tuple[str, ...]:
    def span(read: Callable[[Capacity], int | None], unit: int = 1) -> str:
        values = (read(node.capacity) for node in nodes if node.capacity)
        return _span(value / unit for value in values if value is not None)

    first = nodes[0]
    clocks = [node.clock_seconds for node in nodes if node.clock_seconds is not None]
    backend, host_type = first.boot or ("-" if first.is_host else "not a host", "-")
    return (
        *(first.verdict, str(len(nodes)), span(lambda each: each.cpus), f"{first.gpus:g}"),
        *(span(lambda each: each.memory_mib, 1024), span(lambda each: each.disk_mib, 1024)),
        f"{max(clocks, key=abs):+z.1f}" if clocks else "-",
        *(printable(host_type), printable(backend)),
    )


def _span(values: Iterable[float]) -> str:
    if not (known := sorted(map(round, values))):
        return "-"
    return f"{known[0]}" if known[0] == known[-1] else f"{known[0]}-{known[-1]}"


def _fault(found: Sequence[tuple[str, Finding]]) -> str:
    names, (verdict, subject, detail) = [name for name, _ in found], found[0][1]
    others = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    what = printable(f"{verdict:<4}  {subject}: {detail[:_MOST_DETAIL_CHARS]}")
    return f"{what}\n      on {printable(', '.join(names[:_MOST_NAMES]))}{others}"


def _left_out(rows: Sequence[object]) -> str:
    return f"\nand {len(rows) - _MOST_ROWS} more, which --json lists" * (len(rows) > _MOST_ROWS)


def _totals(reports: Sequence[NodeReport]) -> str:
    failed = sum(each.verdict is Verdict.FAIL for each in reports)
    types = [each.boot.host_type for each in reports if each.boot]
    hosts = f"{counted(len(types), 'host')} of {counted(len(set(types)), 'type')} can run VMs"
    if not any(each.is_host for each in reports):
        hosts = "none has the resources in cluster.hosts"
    return f"{counted(len(reports), 'node')}, {failed} failed; {hosts}"


def _as_json(report: NodeReport) -> Fields:
    capacity = report.capacity._asdict() if report.capacity else dict.fromkeys(Capacity._fields)
    backend, host_type = report.boot or (None, None)
    return {
        "name": report.name,
        "id": report.id,
        "verdict": report.verdict.lower(),
        "is_host": report.is_host,
        "gpus": report.gpus,
        **capacity,
        "clock_seconds": report.clock_seconds,
        "backend": backend,
        "host_type": host_type,
        "checks": [each._asdict() | {"verdict": each.verdict.lower()} for each in report.findings],
    }
