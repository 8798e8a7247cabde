"""JSON Schemas of the files that users write, for editors and other tools."""

from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from envfarm import plugins
from envfarm.config import RunConfig
from envfarm.formats.task_folder import TaskFile
from envfarm.grading.grader import Grader

_DIALECT = "https://json-schema.org/draft/2020-12/schema"

Schema = dict[str, Any]


def run_schema() -> Schema:
    return {"$schema": _DIALECT, **RunConfig.model_json_schema(), "title": "envfarm run config"}


def task_schema() -> Schema:
    """It has the keys of each installed grader. One that is named by its path may have any."""
    names = sorted(plugins.registered("graders"))
    kinds: dict[str, type[Grader]] = {n: plugins.load("graders", "grader", n) for n in names}
    models: list[type[BaseModel]] = [TaskFile, *kinds.values()]
    references, whole = models_json_schema([(model, "validation") for model in models])
    definitions: Schema = whole["$defs"]
    choices = []
    for name, kind in kinds.items():
        reference = references[kind, "validation"]
        definitions[reference["$ref"].rpartition("/")[2]]["properties"]["type"] = {"type": "string"}
        is_named = {"properties": {"type": {"const": name}}, "required": ["type"]}
        choices.append({"if": is_named, "then": reference})
    spec = definitions["GraderSpec"]
    spec["allOf"] = choices
    spec["properties"]["type"]["anyOf"] = [{"enum": names}, {"pattern": ":"}]
    top = definitions.pop(TaskFile.__name__)
    return {"$schema": _DIALECT, **top, "title": "envfarm task.toml", "$defs": definitions}
