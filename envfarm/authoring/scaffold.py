"""Writes a small task that validates as it stands, for its author to edit."""

import os
import shutil
import tempfile
import tomllib
from importlib import resources
from pathlib import Path
from string import Template

import tomli_w

from envfarm import image_names
from envfarm.errors import InputError
from envfarm.farm.images import check_image
from envfarm.formats.task_folder import INSTRUCTION, SETTINGS, save_task
from envfarm.inputs import naming, read_toml, suggest, unreadable, validate
from envfarm.task import TREES, Task

_DOCKERFILE = "image/Dockerfile"
# Each template's example, and the image that it runs on.
_TEMPLATES = {
    "python": ("python", "python"),
    "node": ("node", "node"),
    "shell": ("shell", "python"),
    "dockerfile": ("python", _DOCKERFILE),
}


def scaffold(folder: Path, template: str | None = None, image: str | None = None) -> None:
    """The folder must be new or empty. A local image is copied into it."""
    template = _choose(template, image)
    example, own_image = _TEMPLATES[template]
    if image is not None:
        with naming("--image"):
            check_image(image := image_names.anchored(image, Path()))
    try:
        if os.path.lexists(folder) and (not folder.is_dir() or any(folder.iterdir())):
            raise InputError(f"{folder}: already exists; name a new or an empty folder")
        with tempfile.TemporaryDirectory() as staging:
            _draft(draft := Path(staging, "task"), _read(example), image, own_image)
            shutil.copytree(draft, folder, symlinks=True, dirs_exist_ok=True)
    except OSError as error:
        raise unreadable(folder, error) from None


def _choose(template: str | None, image: str | None) -> str:
    """An image that is not bundled may have no language but the shell."""
    if template is None:
        name = "python" if image is None else image.removeprefix(image_names.BUNDLED_PREFIX)
        return name if name in ("python", "node") else "shell"
    if template not in _TEMPLATES:
        raise InputError(f"--template: no template {template!r}{suggest(template, _TEMPLATES)}")
    if template == "dockerfile" and image is not None:
        raise InputError("--image: the dockerfile template writes its own; give one or the other")
    return template


def _draft(folder: Path, files: dict[str, str], image: str | None, own_image: str) -> None:
    common = _read("common")
    fields = {"name": "new", "instruction": files[INSTRUCTION].strip(), "image": image or "python"}
    trees = {name: _under(name, files) for name in TREES}
    save_task(validate(Task, tomllib.loads(files[SETTINGS]) | fields | trees, "--image"), folder)
    if own_image == _DOCKERFILE:
        (folder / _DOCKERFILE).parent.mkdir()
        (folder / _DOCKERFILE).write_text(common["dockerfile"], "utf-8")
    # Saving says where a local image was put, but it writes no comments.
    saved = read_toml(folder / SETTINGS)["image"] if image else own_image
    header = Template(common["header"]).substitute(image=tomli_w.dumps({"image": saved}).strip())
    (folder / SETTINGS).write_text(header + files[SETTINGS], "utf-8")


def _under(folder: str, files: dict[str, str]) -> dict[str, str]:
    prefix = f"{folder}/"
    return {p.removeprefix(prefix): text for p, text in files.items() if p.startswith(prefix)}


def _read(name: str) -> dict[str, str]:
    file = resources.files("envfarm.authoring") / "templates" / f"{name}.toml"
    return tomllib.loads(file.read_text("utf-8"))
