"""`envfarm task new`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from envfarm.cli.text import columns, printable
from envfarm.errors import InputError

_PARTS = {
    "task.toml": "the machine and the graders",
    "instruction.md": "what the policy is told",
    "image": "what the machine is built from",
    "workspace": "the files that the policy starts with",
    "tests": "hidden from the policy",
    "solution": "laid over the workspace; or put a solve.sh here",
}


def new(
    path: Annotated[str, typer.Argument(metavar="PATH", help="A new or empty folder.")],
    template: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="python (the default), node, shell or dockerfile."),
    ] = None,
    image: Annotated[
        str | None,
        typer.Option(
            "--image",
            metavar="IMAGE",
            help="Use this image, recipe or Dockerfile. The template is then shell by default.",
        ),
    ] = None,
) -> None:
    """Write a small task that validates as it stands, to edit into your own."""
    from envfarm.authoring.scaffold import scaffold

    if not path:
        raise InputError("PATH: is empty; name the folder to make")
    scaffold(folder := Path(path), template, image)
    # A folder that starts with a dash would be taken for a flag.
    quoted = printable(shlex.quote(f"./{path}" if path.startswith("-") else path))
    parts: list[tuple[str, ...]] = [
        (f"  {name}{'/' * (folder / name).is_dir()}", role)
        for name, role in _PARTS.items()
        if (folder / name).exists()
    ]
    print(f"Wrote {quoted}:\n{columns(parts)}\n\nEdit those, and then:")
    print(f"  envfarm task validate {quoted}")
    print(f"  envfarm task audit {quoted}")
    print(f"  envfarm run --tasks {quoted} --policy oracle")
