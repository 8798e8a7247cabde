"""Tells whether two tasks are the same problem, whatever their names and wherever they lie."""

from pathlib import Path

from envfarm import image_names, plugins
from envfarm.farm.images import content_digest, file_digest
from envfarm.inputs import unreadable
from envfarm.task import GraderSpec, Task


def problem_digest(task: Task) -> str:
    """An image or a grader in a file counts by its content, and not by its path."""
    image = content_digest(task.image) if image_names.local_path(task.image) else task.image
    graders = [_by_content(spec) for spec in task.graders]
    return task.model_copy(update={"image": image, "graders": graders}).digest


def _by_content(spec: GraderSpec) -> GraderSpec:
    if not plugins.is_file_reference(spec.type):
        return spec
    file, _, attribute = spec.type.rpartition(":")
    try:
        return spec.model_copy(update={"type": f"{file_digest(Path(file))}:{attribute}"})
    except OSError as error:
        raise unreadable(Path(file), error) from None
