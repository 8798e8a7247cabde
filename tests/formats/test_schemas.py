import json
import tomllib

import pytest
from jsonschema import Draft202012Validator

from envfarm.authoring.schemas import run_schema, task_schema
from support import ADD_TOML, ROOT

SCHEMAS = {"task": task_schema, "run": run_schema}


def validator(kind):
    return Draft202012Validator(json.loads((ROOT / f"docs/schemas/{kind}.json").read_text()))


@pytest.mark.parametrize("kind", SCHEMAS)
def test_the_published_schema_is_current(kind):
    Draft202012Validator.check_schema(schema := SCHEMAS[kind]())
    assert validator(kind).schema == schema, f"envfarm schema {kind} > docs/schemas/{kind}.json"


def test_the_bundled_files_match_their_schemas():
    tasks = validator("task")
    for path in [*ROOT.glob("tasks/*/task.toml"), *ROOT.glob("examples/*/task.toml")]:
        tasks.validate(tomllib.loads(path.read_text()))
    validator("run").validate(tomllib.loads((ROOT / "tasks/demo.toml").read_text()))


@pytest.mark.parametrize(
    ("kind", "text", "is_valid"),
    [
        ("task", 'setup = "make"\nnetwork.setup = "pypi.org"\n' + ADD_TOML + "tolerance = 1", True),
        ("task", '[[graders]]\ntype = "mine.py:Mine"\nword = "a"', True),
        ("task", '[[graders]]\ntype = "pytest"\npartail = true', False),
        ("task", '[[graders]]\ntype = "pytset"', False),
        ("task", '[[graders]]\ntype = "command"', False),
        ("task", "cpus = 0\n" + ADD_TOML, False),
        ("task", 'imgae = "node"\n' + ADD_TOML, False),
        ("run", 'tags = "easy"\n[[mix]]\ntasks = "a"\nweight = 2', True),
        ("run", 'tasks = "a"\nlimits.turn = 3', False),
    ],
)
def test_a_schema_tells_good_from_bad(kind, text, is_valid):
    assert validator(kind).is_valid(tomllib.loads(text)) == is_valid
