"""What is simulated. docs/capacity.md says which figures are measured and which assumed."""

from pydantic import BaseModel, ConfigDict

from envfarm.config import RunConfig


class Scenario(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    hosts: int = 500
    concurrency: int = 200
    group_size: int = 16
    groups_per_host: int = 8
    """In each step."""
    steps: int = 6
    max_staleness: int = 4
    tasks_per_host: int = 200
    hosts_per_pool: int = 10
    seed: int = 0

    tokens: int = 100
    median_seconds: float = 90.0
    sigma: float = 0.8
    limit_seconds: float = 360.0
    grading_seconds: float = 0.67

    join_seconds: float = 60.0
    """Hosts come up evenly over this time."""
    image_mb: float = 301.0
    store_mb_per_second: float = 5000.0
    boot_seconds: float = 6.7
    restores_per_second: float = 9.0
    host_life_seconds: float = 4 * 3600.0
    """On average. Deaths come at even intervals, once the burst could be full."""
    notice_seconds: float = 13.0
    replacement_seconds: float = 120.0
    report_seconds: float = 5.0
    """How often a host says which episodes have ended. With 0, it never does."""
    renewal_seconds: float = 10.0
    packs: bool = True
    """Whether hosts encode their groups, or leave that to the controller."""

    train_seconds: float = 30.0
    swap_seconds: float = 10.0
    slow_swap_seconds: float = 120.0
    """That of every tenth pool."""

    latency_seconds: float = 0.005
    group_cpu_seconds: float = 0.0027
    """What Ray costs the controller for a group, and below for a report or a lease's renewal."""
    call_cpu_seconds: float = 0.001
    fsync_seconds: float = 0.0013
    cpu_factor: float = 1.0
    """The virtual seconds that a second of the controller's CPU time costs."""

    @property
    def vms(self) -> int:
        return self.hosts * self.concurrency

    @property
    def groups_per_step(self) -> int:
        return self.hosts * self.groups_per_host

    @property
    def death_seconds(self) -> float:
        return self.host_life_seconds / self.hosts

    def config(self) -> RunConfig:
        train = {"steps", "groups_per_step", "max_staleness"}
        return RunConfig.model_validate(
            self.model_dump(include={"concurrency", "group_size", "seed"})
            | {"tasks": "simulated", "policy": "simulated", "cluster": {"address": "local"}}
            | {"train": {key: getattr(self, key) for key in train}}
        )
