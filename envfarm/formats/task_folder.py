"""Reads and writes the task folder format."""

import difflib
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import tomli_w
from pydantic import StrictBool

from envfarm import image_names, plugins
from envfarm.errors import InputError
from envfarm.formats import trees
from envfarm.inputs import read_text, read_toml, unreadable, validate
from envfarm.task import TREES, Task, TaskSettings

SETTINGS = "task.toml"
INSTRUCTION = "instruction.md"

_SOLVE = "solve.sh"
_AGENT = "agent"
_PARTS = (SETTINGS, INSTRUCTION, *TREES)
_MARKS = (SETTINGS, INSTRUCTION, "task.yaml")


class TaskFile(TaskSettings):
    """The keys of `task.toml`."""

    verbatim: StrictBool = False


def is_task_folder(folder: Path) -> bool:
    """Also true of a broken one, so that it is reported and not passed over."""
    # One call, where listing each of 100,000 folders would take three.
    if os.access(folder / SETTINGS, os.F_OK):
        return True
    return any(name.lower() in _MARKS for name in os.listdir(folder))


def load_task_folder(folder: Path) -> Task:
    """Its `image` and its plugins' files are still relative to the folder."""
    _refuse_near_misses(folder)
    for part in (SETTINGS, INSTRUCTION):
        trees.refuse_a_link_out(folder / part, folder)
    settings = dict(validate(TaskFile, read_toml(folder / SETTINGS), folder / SETTINGS))
    _refuse_an_image_outside("image", settings["image"], folder)
    if (agent := settings["agent"]) and agent.image:
        _refuse_an_image_outside("agent.image", agent.image, folder)
    instruction = read_text(folder / INSTRUCTION).strip()
    if not instruction:
        raise InputError(f"{folder / INSTRUCTION}: is empty")
    verbatim = settings.pop("verbatim")
    files = {name: trees.read_tree(folder / name, folder, verbatim) for name in TREES}
    for path in files["solution"]:
        if path.lower() == _SOLVE and _SOLVE not in files["solution"]:
            raise InputError(f"{folder / 'solution' / path}: should be named '{_SOLVE}'")
    name = os.path.basename(os.path.abspath(folder))
    return validate(Task, {**settings, **files, "name": name, "instruction": instruction}, folder)


def save_task(task: Task, folder: Path) -> None:
    """Makes a new folder, which appears whole and has all that the task needs from this host."""
    if os.path.lexists(folder):
        raise InputError(f"{folder}: already exists")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder.parent) as staging:
            _write(task, draft := Path(staging, "task"))
            draft.rename(folder)
    except OSError as error:
        raise unreadable(Path(error.filename or folder), error) from None
    except ValueError as error:
        raise InputError(f"{folder}: {error}; save the task as JSONL") from None


def _refuse_an_image_outside(key: str, image: str, folder: Path) -> None:
    if (path := image_names.local_path(image)) and trees.leaves(folder / path, folder):
        raise InputError(f"{folder / SETTINGS}: {key}: leads out of the task's folder; copy it in")


def _refuse_near_misses(folder: Path) -> None:
    """A misnamed `workspace` would otherwise pass as a task that starts with no files."""
    present = set(os.listdir(folder))
    absent = set(_PARTS) - present
    for name in sorted(present.difference(_PARTS)):
        if meant := difflib.get_close_matches(name.lower(), absent, n=1, cutoff=0.85):
            raise InputError(f"{folder / name}: should be named '{meant[0]}'")


def _write(task: Task, folder: Path) -> None:
    folder.mkdir()
    settings: dict[str, Any] = {"format": task.format, "image": _copy_image(task.image, folder)}
    keys = TaskSettings.model_fields.keys() - settings.keys()
    settings |= task.model_dump(include=keys, exclude_defaults=True)
    if task.agent and task.agent.image:
        settings["agent"]["image"] = _copy_agent_image(task.agent.image, folder)
    _copy_plugins(settings, folder)
    for name in TREES:
        trees.write_tree(folder / name, tree := getattr(task, name))
        if trees.with_runnable_scripts(tree) != tree:
            settings["verbatim"] = True
        for path, file in tree.items():
            if file.kind == "symlink" and trees.leaves(folder / name / path, folder):
                raise ValueError(f"{name}/{path}: a folder cannot hold a link that leads out of it")
    try:
        (folder / SETTINGS).write_text(tomli_w.dumps(settings), "utf-8")
    except TypeError as error:
        raise ValueError(f"graders: {error}") from None
    (folder / INSTRUCTION).write_text(f"{task.instruction}\n", "utf-8")


def _copy_image(image: str, folder: Path) -> str:
    if (local := image_names.local_path(image)) is None:
        return image
    source = Path(local)
    is_dockerfile = image_names.kind_of(image) is image_names.ImageKind.DOCKERFILE
    if not (is_dockerfile or source.is_dir()):
        shutil.copyfile(source, folder / (name := source.name.replace(SETTINGS, "image.toml")))
        return image_names.with_path(image, name)
    context = source.parent if is_dockerfile else source
    # A Dockerfile at the top of a task's folder may copy that task's workspace.
    place, skip = (Path(), _PARTS) if (context / SETTINGS).exists() else (Path("image"), ())
    trees.write_tree(folder / place, trees.read_tree(context, context, verbatim=True, skip=skip))
    return image_names.with_path(image, str(place / source.relative_to(context)))


def _copy_agent_image(image: str, folder: Path) -> str:
    """Into a folder of its own, as its files may have the same names as the task's image's."""
    if image_names.local_path(image) is None:
        return image
    (folder / _AGENT).mkdir(exist_ok=True)
    copy = _copy_image(image, folder / _AGENT)
    return image_names.with_path(copy, f"{_AGENT}/{image_names.local_path(copy)}")


def _copy_plugins(settings: dict[str, Any], folder: Path) -> None:
    copied: dict[str, Path] = {}

    def copy(key: str, name: str) -> str:
        if not plugins.is_file_reference(name):
            return name
        file, _, attribute = name.rpartition(":")
        source = Path(file)
        if copied.setdefault(source.name, source) != source:
            raise ValueError(f"{key}: two files are called {source.name}")
        shutil.copyfile(source, folder / source.name)
        return f"{source.name}:{attribute}"

    for grader in settings["graders"]:
        grader["type"] = copy("graders", grader["type"])
    if "tools" in settings:
        settings["tools"] = [copy("tools", tool) for tool in settings["tools"]]
