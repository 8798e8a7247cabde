"""Puts tasks together. Those of one repository differ only in a few files and their tests."""

import math
import re
from collections.abc import Sequence
from pathlib import Path

import tomli_w
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from envfarm.authoring.synthesis.candidates import Candidate
from envfarm.authoring.synthesis.project import Project
from envfarm.authoring.synthesis.settings import Settings
from envfarm.errors import InputError
from envfarm.farm.images import check_image
from envfarm.files import File
from envfarm.image_names import anchored, local_path
from envfarm.task import WORKSPACE, GraderSpec, Task

_LEAST_SECONDS = 300
_MOST_FUNCTION_TAGS = 100
_MOST_VISIBLE = 1000


def image_of(project: Project, settings: Settings) -> list[str]:
    """Its name, and then what pip adds. A --pip replaces the repository's rule for that package."""
    chosen = {_package(line): line for line in settings.pip}
    if canonicalize_name(project.name) in chosen:
        raise InputError(f"--pip {project.name}: that would put the correct code in the image")
    if settings.image is None:
        own = [line for line in project.requirements if _package(line) not in chosen]
        return ["python", *sorted([*own, *chosen.values()])]
    check_image(image := anchored(settings.image, Path()))
    if chosen and local_path(image):
        raise InputError(f"--pip: does not apply to {settings.image}; add the packages to that")
    return [image, *sorted(chosen.values())]


def _package(requirement: str) -> str:
    try:
        return canonicalize_name(Requirement(requirement).name)
    except InvalidRequirement:
        raise InputError(f"--pip {requirement}: should be as in 'numpy' or 'numpy>=2'") from None


def intact_task(project: Project, image: list[str], recipe: Path) -> Task:
    """The repository with nothing wrong. `recipe` is written if pip adds to the image."""
    if image[1:]:
        recipe.write_text(tomli_w.dumps({"base": image[0], "pip": image[1:]}), encoding="utf-8")
    is_ours, shared = image[0] == "python", project.shared_with_tests[:_MOST_VISIBLE]
    return Task(
        name=project.name,
        instruction="-",
        image=str(recipe.absolute()) if image[1:] else image[0],
        # The overlay writes links in /tests, and reads them from /workspace.
        workdir=None if is_ours else WORKSPACE,
        user=None if is_ours else "root",
        visible=[re.sub(r"[][*?\\]", r"\\\g<0>", f"{WORKSPACE}/{path}") for path in shared],
        workspace=project.workspace,
        tests=project.tests,
        graders=[GraderSpec(type="pytest")],
    )


def broken_task(
    intact: Task,
    project: Project,
    candidate: Candidate,
    failing: Sequence[str],
    required: Sequence[str],
    seconds: float,
) -> Task:
    """`seconds` is what the required tests take. The instruction is still to be written."""
    correct = {path: project.workspace[path] for path in candidate.files}
    broken = {p: File(data=data, mode=correct[p].mode) for p, data in candidate.files.items()}
    grader = {
        "type": "pytest",
        "timeout": _LEAST_SECONDS * max(1, math.ceil(5 * seconds / _LEAST_SECONDS)),
        "fail_to_pass": list(failing),
        "pass_to_pass": sorted(set(required) - set(failing)),
    }
    fields = {
        "name": _name(project, candidate),
        "tags": _tags(project, candidate),
        "workspace": project.workspace | broken,
        "solution": correct,
        "graders": [GraderSpec.model_validate(grader)],
    }
    return intact.model_copy(update=fields)


def _name(project: Project, candidate: Candidate) -> str:
    words = [project.name, candidate.method, *(each.name for each in candidate.functions[:1])]
    return re.sub(r"[^\w.-]", "", "-".join(words))[:100] + f"-{str(candidate.code)[:8]}"


def _tags(project: Project, candidate: Candidate) -> list[str]:
    modules = [project.layout.module_name(path) for path in candidate.files]
    # A split by function needs the tag on every task, even one whose change is outside them all.
    functions = [project.full_name(each) for each in candidate.functions] or modules
    tags = [f"synth:{candidate.method}", f"repo:{project.name}", *(f"module:{m}" for m in modules)]
    tags += [*(f"function:{name}" for name in functions[:_MOST_FUNCTION_TAGS]), *candidate.tags]
    return list(dict.fromkeys(tag[:255] for tag in tags))
