"""Reads a Harbor task folder, which is also the format of Terminal-Bench 2."""

import os
import re
import shlex
from dataclasses import replace
from itertools import dropwhile
from pathlib import Path

from envfarm.errors import InputError
from envfarm.files import File, Tree
from envfarm.formats.foreign.compose import COMPOSE, read_compose, service_names
from envfarm.formats.foreign.container import IDLE, Container
from envfarm.formats.foreign.folders import inside, read_unignored
from envfarm.formats.foreign.harbor_config import Environment, HarborConfig
from envfarm.formats.foreign.keys import tags
from envfarm.formats.foreign.overrides import Fields
from envfarm.formats.trees import read_tree
from envfarm.image_names import anchored
from envfarm.inputs import read_text, read_toml, validate
from envfarm.network_rules import EVERYWHERE

SETTINGS = "task.toml"

_LOGS = "/logs/agent /logs/verifier /logs/artifacts"
_CANARY = re.compile(r"(#|<!--).*canary.*", re.IGNORECASE)
_SHELL_SCRIPT = re.compile(rb"(?!#!)|#!.*\b(ba)?sh[ \t]*\n")


def task_fields(folder: Path) -> Fields:
    path = inside(folder / SETTINGS, folder)
    config = validate(HarborConfig, read_toml(path), path)
    if os.path.lexists(prior := folder / "trajectory.json"):
        raise InputError(f"{prior}: envfarm does not support starting from an earlier trajectory")
    container = container_of(config.environment, folder / "environment", folder)
    baseline = [] if container.is_offline else config.environment.baseline
    own = config.verifier.environment
    network = {
        "rollout": config.agent.rules(baseline),
        "grading": config.verifier.rules(own.baseline if own else baseline),
    }
    return _machine(config.environment, container, folder) | {
        "instruction": _instruction(inside(folder / "instruction.md", folder)),
        "tags": _tags(config, is_public=any(EVERYWHERE in rules for rules in network.values())),
        "user": config.agent.user or container.user,
        "time_limit": config.agent.timeout_sec,
        "network": network,
        "carry": "machine",
        "graders": [_grader(config, container, folder)],
        "tests": read_unignored(folder / "tests", folder),
        "solution": _solution(read_unignored(folder / "solution", folder), config.solution.env),
    }


def container_of(environment: Environment, source: Path, folder: Path) -> Container:
    """Harbor's own service is `main`, and a Compose file in `source` adds to it."""
    container = Container(dockerfile=source / "Dockerfile")
    if os.path.lexists(compose := source / COMPOSE):
        if others := [name for name in service_names(compose, folder) if name != "main"]:
            problem = f"envfarm does not support several services (main, {', '.join(others)[:200]})"
            raise InputError(f"{compose}: services: {problem}")
        container = read_compose(compose, folder, {"CONTEXT_DIR": "."})
    elif (near := compose.with_suffix(".yml")).is_file() and "main" in service_names(near, folder):
        raise InputError(f"{near}: should be named '{COMPOSE}'")
    if check := environment.healthcheck:
        container = replace(container, ready=check.command, ready_timeout=check.patience)
    return replace(
        container,
        reference=container.reference or environment.docker_image,
        command=IDLE if container.command is None else container.command,
        env=container.env | environment.env,
        workdir=environment.workdir or container.workdir,
        cpus=environment.cpus or container.cpus,
        memory_mib=environment.memory_mb or environment.memory or container.memory_mib,
        disk_mib=environment.storage_mb or environment.storage,
    )


def _machine(environment: Environment, container: Container, folder: Path) -> Fields:
    fields = container.task_fields(folder) | {
        "setup": [f"mkdir -p {_LOGS} && chmod 777 {_LOGS}"],
        "setup_timeout": environment.build_timeout_sec,
    }
    source = folder / "environment"
    # With nothing to build, the folder holds the files to start with.
    if container.dockerfile == source / "Dockerfile" and not _defines_an_image(source):
        fields["workspace"] = read_tree(source, folder)
    return fields


def _defines_an_image(source: Path) -> bool:
    return any(os.path.lexists(source / name) for name in ("Dockerfile", COMPOSE))


def _grader(config: HarborConfig, container: Container, folder: Path) -> Fields:
    verifier = config.verifier
    grader: Fields = {"type": "harbor", "timeout": verifier.timeout_sec, "env": verifier.env}
    grader["collect"] = [
        {"command": hook.command, "timeout": hook.timeout_sec, "user": hook.user or container.user}
        for hook in verifier.collect
    ]
    if verifier.is_separate:
        grader["separate"] = _separate(config, folder)
    if user := verifier.user or (not verifier.is_separate and container.user):
        grader["user"] = user
    return _without_unset(grader)


def _separate(config: HarborConfig, folder: Path) -> Fields:
    own = config.verifier.environment
    has_tests = bool(own and own.docker_image) or _defines_an_image(folder / "tests")
    image = (own and own.docker_image) if has_tests else config.environment.docker_image
    environment = (own or config.environment).model_copy(update={"docker_image": image})
    container = container_of(
        environment, folder / ("tests" if has_tests else "environment"), folder
    )
    machine = _machine(environment, container, folder)
    machine["image"] = anchored(machine["image"], folder)
    return {
        "machine": {key: value for key, value in machine.items() if key != "workspace"},
        "has_tests": has_tests,
        "artifacts": [{"path": a.source, "exclude": a.exclude} for a in config.artifacts],
    }


def _without_unset(table: Fields) -> Fields:
    """TOML has no null, and a task can be saved as a folder."""

    def cleaned(value: object) -> object:
        if isinstance(value, list):
            return list(map(cleaned, value))
        return _without_unset(value) if isinstance(value, dict) else value

    return {key: cleaned(value) for key, value in table.items() if value is not None}


def _instruction(path: Path) -> str:
    lines = read_text(path).strip().split("\n")
    # These mark the file for those who filter training data, and the agent is not shown them.
    text = "\n".join(dropwhile(lambda line: _CANARY.fullmatch(line.strip()), lines)).strip()
    if not text:
        raise InputError(f"{path}: is empty")
    return text


def _solution(tree: Tree, env: dict[str, str]) -> Tree:
    """Harbor runs the script as a program, with its own variables."""
    if not (script := tree.get("solve.sh")):
        return {}
    if not env and _SHELL_SCRIPT.match(script.data):
        return tree
    variables = shlex.join(f"{name}={value}" for name, value in env.items())
    return tree | {
        ".solve.sh": script.model_copy(update={"mode": 0o755}),
        "solve.sh": File(data=f'exec env {variables} "$BASH" -c /solution/.solve.sh\n'.encode()),
    }


def _tags(config: HarborConfig, is_public: bool) -> list[str]:
    labels = {key: config.metadata.get(key) for key in ("difficulty", "category")}
    labels["network"] = is_public and "public"
    listed = config.metadata.get("tags")
    plain = [*(listed if isinstance(listed, list) else ()), *config.task.keywords]
    return tags({"format": "harbor", **labels}, plain)
