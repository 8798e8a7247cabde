"""A task as a value: complete and serialisable."""

import hashlib
import json
import posixpath
import re
from collections.abc import Callable, Mapping, Sequence
from io import StringIO
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pathspec import GitIgnoreSpec
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    StrictBool,
    field_validator,
    model_validator,
)
from pydantic_core import to_jsonable_python

from envfarm import plugins
from envfarm.config import Tag, VmDisk, VmMemory
from envfarm.config.harness import AgentProgram, SystemPrompt, ToolList
from envfarm.files import File, Tree, digest
from envfarm.inputs import Strict, matching
from envfarm.network_rules import AllowList

WORKSPACE = "/workspace"
TESTS = "/tests"

TREES = ("workspace", "tests", "solution")
# So that a task which does not use them keeps its digest.
_HASHED_IF_SET = ("tools", "system_prompt", "linter", "agent")

Carry = Literal["files", "disk", "live", "machine"]
_Content = str | bytes | File | Mapping[str, object]


def _as_script(command: str) -> str:
    if "\0" in command or not command.strip():
        raise ValueError("should be a shell command")
    return command


def _as_instruction(text: str) -> str:
    """As a folder's is read, so that a task is the same in every form."""
    if not (text := StringIO(text, newline=None).read().strip()):
        raise ValueError("is empty")
    return text


def _as_pattern(pattern: str) -> str:
    try:
        GitIgnoreSpec.from_lines([pattern])
    except (ValueError, re.error):
        raise ValueError(f"should be a pattern as in .gitignore (got {pattern[:80]!r})") from None
    return pattern


def _as_workdir(path: str) -> str:
    folder = "/" + posixpath.normpath(path).lstrip("/")
    if "\0" in path or not path.startswith("/"):
        raise ValueError(f"should be an absolute path in the VM (got {path[:80]!r})")
    if (top := folder.split("/")[1]) in ("tests", "solution", "proc", "sys", "dev"):
        raise ValueError(f"cannot be in /{top}")
    return folder


# Linux passes at most 128 KiB in one argument.
ShellCommand = Annotated[str, Field(min_length=1, max_length=30_000), AfterValidator(_as_script)]
_Seconds = Annotated[float, Field(gt=0, le=86400, strict=True)]
Workdir = Annotated[str, Field(max_length=1000), AfterValidator(_as_workdir)]
User = Annotated[str, matching(r"[\w.$-]{1,64}(:[\w.$-]{1,64})?", "USER or USER:GROUP")]
Environment = Annotated[
    dict[
        Annotated[str, matching(r"[^=\0]{1,255}", "the name of a variable")],
        Annotated[str, Field(max_length=30_000), matching(r"[^\0]*", "text with no NUL")],
    ],
    Field(max_length=1000),
]


class GraderSpec(Strict):
    """One `[[graders]]` table. The grader that `type` names validates the other keys."""

    model_config = ConfigDict(extra="allow")

    type: str = Field(min_length=1)

    @model_validator(mode="before")
    @classmethod
    def _from_a_grader(cls, value: Any) -> Any:
        if isinstance(value, dict):
            return value | _sets_in_order(value, value)
        if not isinstance(value, BaseModel) or isinstance(value, GraderSpec):
            return value
        keys = value.model_dump(mode="json", exclude_unset=True, by_alias=True)
        keys |= _sets_in_order(value.model_dump(exclude_unset=True, by_alias=True), keys)
        return {"type": plugins.name_of("graders", type(value)), **keys}


def _sets_in_order(given: dict[str, Any], plain: dict[str, Any]) -> dict[str, list[Any]]:
    """A set's order differs between processes, and a task's digest must not."""
    sets = (key for key, value in given.items() if isinstance(value, set | frozenset))
    return {key: sorted(plain[key], key=repr) for key in sets}


class Service(Strict):
    """A program that is running, and ready, when each clone wakes."""

    name: Annotated[str, matching(r"\w[\w.-]{0,63}", "up to 64 letters, digits, _, . and -")]
    command: ShellCommand
    ready: ShellCommand
    timeout: _Seconds = 120.0


class Network(Strict):
    """The hosts that each stage may reach."""

    setup: AllowList = Field(default_factory=list)
    rollout: AllowList = Field(default_factory=list)
    grading: AllowList = Field(default_factory=list)


class TaskSettings(Strict):
    """What a task says of its machine and its graders."""

    format: Literal[1] = 1
    tags: list[Tag] = Field(default_factory=list, max_length=256)
    image: str = Field(default="python", min_length=1, max_length=4096)
    workdir: Workdir | None = None
    user: User | None = None
    env: Environment = Field(default_factory=dict)
    graders: list[GraderSpec] = Field(min_length=1, max_length=64)
    carry: Carry = "files"
    cpus: int = Field(default=1, ge=1, le=32, strict=True)
    memory_mib: VmMemory | None = None
    disk_mib: VmDisk | None = None
    park: StrictBool = True
    time_limit: _Seconds | None = None
    setup: list[ShellCommand] = Field(default_factory=list, max_length=256)
    setup_timeout: _Seconds = 1800.0
    services: list[Service] = Field(default_factory=list, max_length=64)
    network: Network = Network()
    visible: list[Annotated[str, Field(max_length=1000), AfterValidator(_as_pattern)]] = Field(
        default_factory=list, max_length=1000
    )
    tools: ToolList | None = None
    system_prompt: SystemPrompt | None = None
    linter: ShellCommand | None = None
    agent: AgentProgram | None = None

    @field_validator("tools", mode="before")
    @classmethod
    def _from_classes(cls, value: Any) -> Any:
        if not isinstance(value, list | tuple):
            return value
        return [plugins.name_of("tools", v) if isinstance(v, type) else v for v in value]

    @field_validator("setup", mode="before", json_schema_input_type=str | list[str])
    @classmethod
    def _from_one_command(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @model_validator(mode="after")
    def _has_something_to_carry(self) -> Self:
        if self.workdir == "/" and self.carry == "files":
            raise ValueError('workdir: "/" is too much to scan; name a folder, or carry the "disk"')
        return self

    @field_validator("services")
    @classmethod
    def _have_distinct_names(cls, services: list[Service]) -> list[Service]:
        if len({service.name for service in services}) < len(services):
            raise ValueError("two services have the same name")
        return services


class Task(TaskSettings):
    """An instruction, the files to start from, and how to grade the result.

    `workspace`, `tests` and `solution` map relative paths to text or bytes.
    """

    name: str = Field(min_length=1, max_length=255)
    instruction: Annotated[str, AfterValidator(_as_instruction)] = Field(min_length=1)
    workspace: Tree = Field(default_factory=dict, repr=False)
    tests: Tree = Field(default_factory=dict, repr=False)
    solution: Tree = Field(default_factory=dict, repr=False)

    if TYPE_CHECKING:
        # What it accepts is wider than what it then holds.
        def __init__(
            self,
            *,
            name: str,
            instruction: str,
            graders: Sequence[BaseModel | Mapping[str, object]],
            workspace: Mapping[str, _Content] = ...,
            tests: Mapping[str, _Content] = ...,
            solution: Mapping[str, _Content] = ...,
            format: Literal[1] = ...,
            tags: Sequence[str] = ...,
            image: str = ...,
            workdir: str | None = ...,
            user: str | None = ...,
            env: Mapping[str, str] = ...,
            carry: Carry = ...,
            cpus: int = ...,
            memory_mib: int | None = ...,
            disk_mib: int | None = ...,
            park: bool = ...,
            time_limit: float | None = ...,
            setup: str | Sequence[str] = ...,
            setup_timeout: float = ...,
            services: Sequence[Service | Mapping[str, object]] = ...,
            network: Network | Mapping[str, str | Sequence[str]] = ...,
            visible: Sequence[str] = ...,
            tools: Sequence[str | type[BaseModel]] | None = ...,
            system_prompt: str | None = ...,
            linter: str | None = ...,
            agent: AgentProgram | Mapping[str, str] | None = ...,
        ) -> None: ...

    def with_images(self, change: Callable[[str], str]) -> Self:
        """With another name for its image, and for its agent's."""
        agent = self.agent and self.agent.with_image(change)
        return self.model_copy(update={"image": change(self.image), "agent": agent})

    @property
    def digest(self) -> str:
        """A hash of all that a policy or a grader works from."""
        unset = (key for key in _HASHED_IF_SET if getattr(self, key) is None)
        settings = self.model_dump(exclude={"name", "tags", "visible", *TREES, *unset})
        plain = to_jsonable_python(settings, bytes_mode="hex", fallback=repr)
        content = json.dumps([plain, digest(self.workspace), digest(self.tests)], sort_keys=True)
        return hashlib.sha256(content.encode()).hexdigest()
