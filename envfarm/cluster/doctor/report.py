"""What is known of one node. What a fault kept from being measured is None."""

from dataclasses import dataclass, field
from typing import NamedTuple

from envfarm.farm.checkup import Finding, Verdict


class Capacity(NamedTuple):
    cpus: int
    memory_mib: int
    """Available."""
    disk_mib: int | None
    """Free, in the cache."""


class Boot(NamedTuple):
    backend: str
    host_type: str
    """Hosts of one type share their snapshots."""


@dataclass
class NodeReport:
    name: str
    id: str
    is_host: bool
    gpus: float
    capacity: Capacity | None = None
    clock_seconds: float | None = None
    """How far it is ahead of the controller's."""
    boot: Boot | None = None
    findings: list[Finding] = field(default_factory=list)

    @property
    def verdict(self) -> Verdict:
        verdicts = (finding.verdict for finding in self.findings)
        return max(verdicts, key=list(Verdict).index, default=Verdict.OK)
