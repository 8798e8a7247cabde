"""Options that several verbs share."""

from typing import Annotated

import typer

TASKS_HELP = "A task folder, a folder of them, JSONL or file.py:function."

Assignments = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a config key. May be repeated."),
]
BackendName = Annotated[
    str | None,
    typer.Option("--backend", metavar="NAME", help="auto, firecracker, qemu or process."),
]
