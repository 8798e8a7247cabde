"""Reads a task folder of Terminal-Bench 1."""

import os
import shlex
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, Field, RootModel

from envfarm.errors import InputError
from envfarm.files import File, Tree
from envfarm.formats.foreign.compose import COMPOSE, read_compose
from envfarm.formats.foreign.container import IDLE, Container
from envfarm.formats.foreign.folders import read_script, read_yaml
from envfarm.formats.foreign.keys import Seconds, lacking, tags
from envfarm.formats.foreign.overrides import Fields
from envfarm.formats.trees import read_tree
from envfarm.inputs import Strict, validate
from envfarm.task import TESTS

SETTINGS = "task.yaml"

_SCRIPT = "run-tests.sh"
_VARIABLES = {
    "T_BENCH_TASK_DOCKER_CLIENT_IMAGE_NAME": "client",
    "T_BENCH_TASK_DOCKER_CLIENT_CONTAINER_NAME": "client",
    "T_BENCH_TASK_DOCKER_NAME_PREFIX": "task",
    "T_BENCH_TEST_DIR": TESTS,
    "T_BENCH_TASK_LOGS_PATH": "logs",
    "T_BENCH_CONTAINER_LOGS_PATH": "/logs",
    "T_BENCH_TASK_AGENT_LOGS_PATH": "agent-logs",
    "T_BENCH_CONTAINER_AGENT_LOGS_PATH": "/agent-logs",
}
_MOUNTS = ("logs:/logs", "agent-logs:/agent-logs")


def _as_pytest(parser: str) -> str:
    if parser != "pytest":
        raise ValueError(f"envfarm does not support the {parser[:80]!r} parser, only pytest")
    return parser


class _Config(Strict):
    instruction: Annotated[str, AfterValidator(str.strip), Field(min_length=1)]
    parser_name: Annotated[str, AfterValidator(_as_pytest)] = "pytest"
    max_agent_timeout_sec: Seconds = 360
    max_test_timeout_sec: Seconds = 60
    run_tests_in_same_shell: Annotated[bool, lacking("tests in the agent's own shell")] = False
    difficulty: str | None = None
    category: str | None = None
    tags: list[Any] | None = None
    author_name: Any = None
    author_email: Any = None
    disable_asciinema: Any = None
    estimated_duration_sec: Any = None
    expert_time_estimate_min: Any = None
    junior_time_estimate_min: Any = None


class _Typed(Strict):
    command: str
    min_timeout_sec: float = 0
    max_timeout_sec: float = 180
    block: bool = False
    append_enter: bool = True


def task_fields(folder: Path) -> Fields:
    config = validate(_Config, read_yaml(folder / SETTINGS, folder), folder / SETTINGS)
    container = Container(dockerfile=folder / "Dockerfile", command=IDLE, env={"TEST_DIR": TESTS})
    if os.path.lexists(folder / COMPOSE):
        container = read_compose(folder / COMPOSE, folder, _VARIABLES, _MOUNTS)
    elif os.path.lexists(misnamed := (folder / COMPOSE).with_suffix(".yml")):
        raise InputError(f"{misnamed}: should be named '{COMPOSE}'")
    labels = {"difficulty": config.difficulty, "category": config.category}
    tests = {_SCRIPT: read_script(folder / _SCRIPT, folder)}
    grader = {"type": "harbor", "script": _SCRIPT, "verdict": "pytest", "user": "root"}
    return container.task_fields(folder) | {
        "instruction": config.instruction,
        "tags": tags({"format": "terminal-bench", **labels}, config.tags or ()),
        "setup": ["mkdir -p /logs /agent-logs && chmod 777 /logs /agent-logs"],
        "time_limit": config.max_agent_timeout_sec,
        "carry": "machine",
        "graders": [grader | {"timeout": config.max_test_timeout_sec}],
        "tests": tests | read_tree(folder / "tests", folder),
        "solution": _solution(folder),
    }


def _solution(folder: Path) -> Tree:
    if os.path.lexists(folder / "solution.sh"):
        return {"solve.sh": read_script(folder / "solution.sh", folder)}
    if not os.path.lexists(path := folder / "solution.yaml"):
        return {}
    steps = validate(RootModel[list[_Typed]], read_yaml(path, folder), path).root
    for number, step in enumerate(steps):
        if not step.append_enter:
            problem = "envfarm does not support solutions that press keys; write a solution.sh"
            raise InputError(f"{path}: [{number}].append_enter: {problem}")
    # On standard input, as at a terminal, the lines after a program's name go to that program.
    typed = "".join(f"{step.command}\n" for step in steps)
    return {"solve.sh": File(data=f"printf %s {shlex.quote(typed)} | bash\n".encode())}
