"""`envfarm schema`."""

import json
from enum import StrEnum
from typing import Annotated

import typer


class Kind(StrEnum):
    TASK = "task"
    RUN = "run"


def schema(kind: Annotated[Kind, typer.Argument(metavar="task|run")]) -> None:
    """Print the JSON Schema of task.toml, or of a run's config."""
    from envfarm.authoring.schemas import run_schema, task_schema

    print(json.dumps(task_schema() if kind is Kind.TASK else run_schema(), indent=2))
