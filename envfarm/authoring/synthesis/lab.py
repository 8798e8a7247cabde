"""Tries changes in VMs that are kept, where a try costs far less than an episode.

One try may spoil the next, so what is found here is only believed once it validates.
"""

import base64
import json
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError

from envfarm.authoring.synthesis.programs import source_of
from envfarm.authoring.synthesis.project import Project
from envfarm.errors import GuestError
from envfarm.farm.farm import Farm
from envfarm.farm.trees import put_tree
from envfarm.farm.vm import VM
from envfarm.task import TESTS, Task

_REPORT = "/tmp/probe.json"
_MOST_REPORT_BYTES = 128 << 20
_MOST_SECONDS = 4 * 3600


class Failure(BaseModel):
    type: str
    message: str = ""
    path: str = ""
    line: int = 0
    values: dict[str, str] = {}
    """The test's parameters."""
    variables: dict[str, str] = {}
    aliases: dict[str, str] = {}
    """The attributes of its class that stand for a class or function of another name."""
    homes: dict[str, str] = {}
    """The module of each of those."""


class Trace(BaseModel):
    seconds: float = 0
    calls: list[tuple[str, int]] = []
    """The file and first line of each function that ran."""
    lines: list[tuple[str, int | None]] = []
    """Those that nothing had run before."""


class Result(Trace):
    passed: bool
    failure: Failure | None = None


class Probe(BaseModel):
    loading: Trace = Trace()
    tests: dict[str, Result] = {}
    hung: bool = False
    output: str = ""


@dataclass(frozen=True)
class Job:
    seconds: float
    """For collecting, and for each test that has no limit of its own."""
    limits: Mapping[str, float] | None = None
    """The tests to run, if not all."""
    files: Mapping[str, bytes] = field(default_factory=dict)
    trace: bool = False
    reverse: bool = False


class Lab:
    def __init__(self, farm: Farm, project: Project, intact: Task) -> None:
        self._farm, self._project, self._intact = farm, project, intact
        self._idle: list[tuple[VM, AsyncExitStack]] = []

    async def aclose(self) -> None:
        while self._idle:
            await self._idle.pop()[1].aclose()

    async def run(self, jobs: Sequence[Job]) -> list[Probe]:
        """A job that wrecks its VM has no results, and costs the others nothing."""
        try:
            return await self._run(jobs) if jobs else []
        except (GuestError, OSError, ValidationError) as error:
            if len(jobs) == 1:
                return [Probe(output=str(error))]
        return [probe for job in jobs for probe in await self.run([job])]

    async def copies(self) -> dict[str, list[str]]:
        """For each module that the image has a copy of, the functions in that copy."""
        layout = self._project.layout
        paths = {layout.from_root(path): path for path in self._project.functions}
        async with self._vm() as vm:
            output = await _python(vm, "copies", list(paths))
        with suppress(ValidationError):
            found = TypeAdapter(dict[str, list[str]]).validate_json(output)
            return {paths[module]: found[module] for module in sorted(found.keys() & paths)}
        raise GuestError("the image could not be searched for copies of the code")

    async def replay(
        self, examples: Sequence[tuple[str, str]], files: Mapping[str, bytes], wanted: int
    ) -> list[int]:
        """Which programs pass as things are, and with `files` raise the error named beside them."""
        request = {"examples": examples, "files": _encoded(files), "wanted": wanted}
        with suppress(GuestError, OSError, ValidationError):
            async with self._vm() as vm:
                roots = self._project.layout.roots
                output = await _python(vm, "replay", request | {"roots": roots})
            found = TypeAdapter(set[int]).validate_json(output)
            return [number for number in range(len(examples)) if number in found][:wanted]
        return []

    async def _run(self, jobs: Sequence[Job]) -> list[Probe]:
        async with self._vm() as vm:
            await _python(vm, "probe", [self._request(job) for job in jobs], _REPORT)
            report = await vm.read(_REPORT, max_bytes=_MOST_REPORT_BYTES)
            probes = TypeAdapter(list[Probe]).validate_json(report)
            if len(probes) != len(jobs):
                raise GuestError("the tests' report is not whole")
            return probes

    def _request(self, job: Job) -> dict[str, Any]:
        layout = self._project.layout
        paths = {test.partition("::")[0] for test in job.limits or layout.test_files}
        modules = {layout.module_name(path).partition(".")[0] for path in self._project.functions}
        files = _encoded(job.files)
        return vars(job) | {"files": files, "paths": sorted(paths), "modules": sorted(modules)}

    @asynccontextmanager
    async def _vm(self) -> AsyncIterator[VM]:
        """It is kept unless the work in it fails."""
        async with AsyncExitStack() as stack:
            if self._idle:
                vm, held = self._idle.pop()
                await stack.enter_async_context(held)
            else:
                snapshot = await self._farm.snapshot(self._intact)
                vm = await stack.enter_async_context(self._farm.restore(snapshot))
                await put_tree(vm, TESTS, self._intact.tests)
            yield vm
            self._idle.append((vm, stack.pop_all()))


def _encoded(files: Mapping[str, bytes]) -> dict[str, str]:
    return {path: base64.b64encode(data).decode() for path, data in files.items()}


async def _python(vm: VM, program: str, request: object, *arguments: str) -> bytes:
    result = await vm.exec(
        ["python3", "-c", source_of(program), *arguments],
        stdin=json.dumps(request).encode(),
        env={"PYTHONHASHSEED": "0", "PYTHONDONTWRITEBYTECODE": ""},
        cwd="/",
        timeout=_MOST_SECONDS,
    )
    if result.timed_out or result.exit_code:
        cause = result.stderr.decode(errors="replace").strip().rpartition("\n")[2][:500]
        raise GuestError(f"python3 exited with {result.exit_code} in the VM: {cause}")
    return result.stdout
