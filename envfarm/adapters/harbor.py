"""A Harbor environment: `harbor run --env envfarm.adapters.harbor:EnvfarmEnvironment`."""

import math
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from harbor.agents.installed.base import NonZeroAgentExitCodeError
from harbor.environments.base import BaseEnvironment, ExecResult, SandboxBuildFailedError
from harbor.environments.capabilities import (
    EnvironmentCapabilities,
    EnvironmentResourceCapabilities,
)
from harbor.environments.definition import (
    should_upload_environment_dir,
    should_use_prebuilt_docker_image,
)
from harbor.environments.options import EnvironmentOptions
from harbor.models.task.config import NetworkPolicy
from harbor.utils.path_filter import filter_paths_by_patterns
from pydantic import Field

from envfarm.adapters.harbor_downloads import Download, Filter, not_excluded
from envfarm.adapters.harbor_machine import Blueprint, Machine, rules_of
from envfarm.adapters.harbor_uploads import upload_file, upload_folder
from envfarm.adapters.shared_farm import shared_farm
from envfarm.config import FarmConfig
from envfarm.errors import FarmError, GuestError, InputError
from envfarm.farm.backends.choice import check_backend
from envfarm.farm.vm import VM

__all__ = ["EnvfarmEnvironment"]

# Harbor's timeouts run while a command is queued, so none may be. `--n-concurrent` bounds the load.
_CPU_SLOTS = 4096
_CANNOT_RUN = 126
_MOST_LOGGED = 5
# Of each stream. The host holds several copies, outside the farm's budget.
_MOST_OUTPUT = 32 << 20


class RuntimeRequestError(RuntimeError):
    """A fault of the farm. Harbor judges an exception by its name, and grades after an unknown one.

    After this one it does not grade, counts no reward, and may retry.
    """


class Options(EnvironmentOptions):
    backend: str = Field(default="auto", description="auto, firecracker, qemu or process.")
    memory_mib: int | None = Field(
        default=None, ge=160, description="The budget of all VMs; by default 3/4 of what is free."
    )
    download_mib: int = Field(
        default=1024, ge=1, description="The most that one download writes to the host."
    )


class _Trial:
    """Shared by an agent's environment and its verifiers'."""

    fault: str | None = None


_trials: WeakValueDictionary[object, _Trial] = WeakValueDictionary()


class EnvfarmEnvironment(BaseEnvironment):
    options_model = Options
    options: Options

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._trial = _Trial()
        self._machine: Machine | None = None
        self._is_offline = self._has_run = False

    @staticmethod
    def type() -> str:
        return "envfarm"

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        return EnvironmentCapabilities(
            disable_internet=True,
            network_allowlist=True,
            network_allowlist_hostnames=True,
            network_allowlist_wildcard_hostnames=True,
            network_allowlist_ipv4_addresses=True,
            network_allowlist_ipv4_cidrs=True,
            dynamic_network_policy=True,
        )

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        return EnvironmentResourceCapabilities(
            cpu_limit=True, memory_limit=True, fractional_cpus=True
        )

    @classmethod
    def preflight(cls, kwargs: dict[str, Any] | None = None) -> None:
        try:
            check_backend(cls.parse_options(kwargs).backend)
        except InputError as error:
            raise ValueError(str(error)) from None

    def _validate_definition(self) -> None:
        """Left to `start`. An exception in the constructor would end every trial of the job."""

    _validate_gpu_support = _validate_tpu_support = _validate_windows_support = _validate_definition

    async def start(self, force_build: bool) -> None:
        self._trial = _trials.setdefault(self.context_id or object(), self._trial)
        self._raise_any_fault()
        try:
            self._machine = await self._start(self._blueprint(force_build))
        except Exception as error:
            self.logger.error("envfarm cannot start %s: %s", self.environment_name, error)
            raise SandboxBuildFailedError(str(error)) from error
        self._has_run = True

    async def stop(self, delete: bool) -> None:
        """Harbor overlooks a failed download or hook, so a fault is raised here once more."""
        machine, self._machine = self._machine, None
        if machine:
            await machine.close()
            self._raise_any_fault()

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        user = self._resolve_user(user)
        async with self._vm() as vm:
            try:
                result = await vm.exec(
                    command,
                    timeout=timeout_sec or math.inf,
                    env=self._merge_env(env),
                    cwd=cwd,
                    user=None if user is None else str(user),
                    max_output=min(vm.most_output, _MOST_OUTPUT),
                )
            except ValueError as error:
                return ExecResult(stdout="", stderr=f"{error}\n", return_code=_CANNOT_RUN)
        stdout, stderr = (data.decode(errors="replace") for data in (result.stdout, result.stderr))
        for stream, text in (("stdout", stdout), ("stderr", stderr)):
            if text and (listener := self._output_callback()):
                await listener(text, stream)
        if result.timed_out:
            raise RuntimeError(f"Command timed out after {timeout_sec} seconds")
        return ExecResult(stdout=stdout, stderr=stderr, return_code=result.exit_code)

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        async with self._vm() as vm:
            await upload_file(vm, Path(source_path), str(target_path))

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        async with self._vm() as vm:
            await upload_folder(vm, Path(source_dir), str(target_dir))

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        async with self._download(source_path) as download:
            await download.file(str(source_path), Path(target_path))

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        # Harbor asks for the logs of a VM that did not start, and would print a traceback.
        if self._has_run or Path(target_dir) != self.trial_paths.agent_dir:
            await self._download_dir(source_dir, target_dir, not_excluded([]))

    # Harbor's own forms of the next two unpack a guest's archive, of any size, on the host.
    async def download_dir_with_exclusions(
        self, *, source_dir: str, target_dir: Path | str, exclude: list[str]
    ) -> None:
        await self._download_dir(source_dir, target_dir, not_excluded(exclude))

    async def download_dir_filtered(
        self,
        *,
        source_dir: str,
        target_dir: Path | str,
        include: Sequence[str] | None = None,
        exclude: Sequence[str] | None = None,
        protect: Sequence[str] | None = None,
    ) -> None:
        def wanted(path: str, is_folder: bool) -> bool:
            matches = filter_paths_by_patterns([path], include=include, exclude=exclude)
            return bool(is_folder or matches or path in (protect or ()))

        await self._download_dir(source_dir, target_dir, wanted)

    async def attach(self) -> None:
        from envfarm.farm.ssh.console import attach

        async with self._vm() as vm:
            context = vm.link.context
            context = replace(context, env={**context.env, **(self._merge_env(None) or {})})
            if self.default_user is not None:
                context = context.with_user(str(self.default_user))
            await attach((await vm.within(context)).link, None)

    async def _apply_network_policy(self, network_policy: NetworkPolicy) -> None:
        # A wrecked guest's successor gets the new rules, and Harbor should go on to grade it.
        with suppress(NonZeroAgentExitCodeError), self._blaming() as machine:
            await machine.allow(self._rules(network_policy))

    async def _start(self, blueprint: Blueprint) -> Machine:
        self._is_offline = blueprint.container.is_offline
        # A later phase's bad rule is refused now, before the agent has spent anything.
        rules, *_ = map(self._rules, (self.network_policy, *self._phase_network_policies))
        keys = self.options.model_dump(include={"backend", "memory_mib"})
        farm = await shared_farm(FarmConfig(**keys, cpu_slots=_CPU_SLOTS))
        self.logger.debug("envfarm: %s", farm.description)
        snapshot = await blueprint.snapshot(farm)
        machine = Machine(
            farm, snapshot, blueprint.launch, self._mount_targets(), self._loose_files()
        )
        await machine.allow(rules)
        async with machine.use():
            return machine

    def _rules(self, policy: NetworkPolicy) -> list[str]:
        rules = rules_of(policy.network_mode.value, policy.allowed_hosts)
        return [] if self._is_offline else rules

    def _blueprint(self, force_build: bool) -> Blueprint:
        if self._host_mounts:
            raise InputError("mounts: envfarm does not mount the host's folders in a VM")
        config, cpus, memory = self.task_env_config, self._effective_cpus, self._effective_memory_mb
        is_prebuilt = should_use_prebuilt_docker_image(
            self.environment_dir, docker_image=config.docker_image, force_build=force_build
        )
        settings = config.model_dump(mode="json", include={"os", "tpu", "storage_mb", "workdir"})
        settings |= {"cpus": cpus, "memory_mb": memory, "gpus": self._effective_gpus}
        settings |= {"docker_image": config.docker_image if is_prebuilt else None}
        blueprint = Blueprint.read(self.environment_dir, settings, self._persistent_env)
        task = blueprint.task
        for kind, asked, given in (("cpu", cpus, task.cpus), ("memory", memory, task.memory_mib)):
            if self._resource_mode(kind) == "limit" and asked != given:
                raise InputError(f"a {kind} limit of {asked} cannot be held; a VM needs {given}")
        return blueprint

    def _loose_files(self) -> Path | None:
        has_some = self._enable_environment_dir_upload and should_upload_environment_dir(
            self.environment_dir, docker_image=self.task_env_config.docker_image
        )
        return self.environment_dir if has_some else None

    async def _download_dir(self, source: str, target: Path | str, wanted: Filter) -> None:
        paths = self.trial_paths
        rewards = (paths.reward_text_path, paths.reward_json_path)
        first = [path.name for path in rewards if path.parent == Path(target)]
        async with self._download(source) as download:
            await download.folder(str(source), Path(target), wanted, first)

    @asynccontextmanager
    async def _download(self, source: str) -> AsyncIterator[Download]:
        async with self._vm() as vm:
            yield (download := Download(vm, self.options.download_mib << 20))
        if missing := download.left_out:
            some = "; ".join(missing[:_MOST_LOGGED])
            self.logger.warning("Left %d out of %s: %s", len(missing), source, some)

    @asynccontextmanager
    async def _vm(self) -> AsyncIterator[VM]:
        with self._blaming() as machine:
            async with machine.use() as vm:
                yield vm

    @contextmanager
    def _blaming(self) -> Iterator[Machine]:
        self._raise_any_fault()
        if not self._machine:
            raise RuntimeRequestError("the VM is not running")
        try:
            yield self._machine
        except GuestError as error:
            self.logger.warning(
                "The VM was wrecked from inside, and all work in it lost: %s", error
            )
            # Harbor grades after this one, and gives the agent no second try.
            raise NonZeroAgentExitCodeError(f"the VM was wrecked from inside: {error}") from error
        except FarmError as error:
            if self._machine:
                self._trial.fault = self._trial.fault or str(error)
            raise RuntimeRequestError(f"envfarm: {error}") from error

    def _raise_any_fault(self) -> None:
        if self._trial.fault:
            raise RuntimeRequestError(f"envfarm: {self._trial.fault}")
