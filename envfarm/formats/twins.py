"""Tells whether two tasks are the same problem, whatever their names and wherever they lie."""

from pathlib import Path

from envfarm import image_names, plugins
from envfarm.farm.images import content_digest, file_digest
from envfarm.inputs import unreadable
from envfarm.task import Task


def problem_digest(task: Task) -> str:
    """An image or a plugin in a file counts by its content, and not by its path."""
    task = task.with_images(lambda i: content_digest(i) if image_names.local_path(i) else i)
    graders = [spec.model_copy(update={"type": _by_content(spec.type)}) for spec in task.graders]
    tools = task.tools and [_by_content(tool) for tool in task.tools]
    return task.model_copy(update={"graders": graders, "tools": tools}).digest


def _by_content(plugin: str) -> str:
    if not plugins.is_file_reference(plugin):
        return plugin
    file, _, attribute = plugin.rpartition(":")
    try:
        return f"{file_digest(Path(file))}:{attribute}"
    except OSError as error:
        raise unreadable(Path(file), error) from None
