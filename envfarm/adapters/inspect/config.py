"""What an Inspect task can say of its machine."""

import json

from pydantic import Field, StrictBool

from envfarm.config import VmDisk, VmMemory
from envfarm.formats.foreign.keys import DISK_MIB, MEMORY_MIB
from envfarm.inputs import Strict, validate
from envfarm.network_rules import AllowList
from envfarm.task import Environment, Service, ShellCommand, Task, User, Workdir

_NOT_A_TASKS = {"backend", "farm_memory_mib", "network", "setup_network"}


class EnvfarmConfig(Strict):
    """The keys mean what they do in a task.toml. Every sample gets a clone of this machine."""

    image: str = Field(default="python", min_length=1, max_length=4096)
    workdir: Workdir | None = None
    user: User | None = None
    env: Environment = Field(default_factory=dict)
    cpus: int = Field(default=1, ge=1, le=32, strict=True)
    memory_mib: VmMemory = MEMORY_MIB
    disk_mib: VmDisk = DISK_MIB
    network: AllowList = Field(default_factory=list)
    setup: list[ShellCommand] = Field(default_factory=list, max_length=256)
    setup_network: AllowList = Field(default_factory=list)
    setup_timeout: float = Field(default=1800.0, gt=0, le=86400)
    services: list[Service] = Field(default_factory=list, max_length=64)
    park: StrictBool = True
    backend: str = "auto"
    farm_memory_mib: int | None = Field(default=None, ge=160, strict=True)

    def __hash__(self) -> int:
        """Inspect keeps configs in sets."""
        return hash(json.dumps(self.model_dump(), sort_keys=True))

    def as_task(self) -> Task:
        """Only for its snapshot. Inspect gives the instruction and does the scoring."""
        fields = self.model_dump(exclude=_NOT_A_TASKS)
        fields["network"] = {"setup": self.setup_network, "rollout": self.network}
        unused = {"instruction": "-", "graders": [{"type": "-"}], "carry": "disk"}
        return validate(Task, {"name": "sandbox", **fields, **unused}, "the sandbox's config")
