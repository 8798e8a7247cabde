"""`envfarm task new` and `envfarm task validate` from the outside."""

import json

import pytest

from envfarm import InputError
from envfarm.authoring.scaffold import scaffold
from envfarm.formats.tasks import load_tasks
from support import envfarm, read_rows, write_files
from validation.parts import BROKEN, CHECK, RUN_CHECK, shell_task


def validate(here, *arguments):
    return envfarm("task", "validate", "--backend", "process", *arguments, cwd=here)


@pytest.fixture
def here(tmp_path):
    loud = {"type": "command", "command": r"printf '\e[2Jboom\n'; false"}
    rubric = {"type": "rubric", "criteria": [{"text": "It is tidy"}]}
    tasks = [
        shell_task(RUN_CHECK, rubric, name="sound"),
        shell_task(name="copied", workspace={"add.sh": BROKEN, "check.sh": CHECK}),
        shell_task(loud, name="loud"),
    ]
    return write_files(tmp_path, {"é tasks.jsonl": "\n".join(t.model_dump_json() for t in tasks)})


@pytest.mark.vm
@pytest.mark.usefixtures("sandboxes")
def test_faults_are_explained_and_their_episodes_are_kept(here):
    result = validate(here, "é tasks.jsonl", "--repeats", 1, "--out", "run")
    assert result.returncode == 1, result.stderr
    for part in ("| /workspace/check.sh is tests/check.sh", r"| \x1b[2Jboom", "passed: 1 of 3"):
        assert part in result.stdout
    assert "sound: the rubric grader was left out" in result.stdout
    assert len(read_rows(here / "run/episodes.jsonl")) == 6
    kept = json.loads((here / "run/run.json").read_text())["validation"]
    assert [verdict["passed"] for verdict in kept] == [True, False, False]


@pytest.mark.vm
@pytest.mark.slow
@pytest.mark.usefixtures("sandboxes")
def test_json_has_the_verdicts_of_the_first_tasks(here):
    flags = ("--repeats", 1, "--limit", 2, "--visible", "check.sh", "--json")
    result = validate(here, "é tasks.jsonl", *flags)
    assert result.returncode == 0, result.stdout + result.stderr
    verdicts = json.loads(result.stdout)["tasks"]
    assert [(v["task"], v["solution"]) for v in verdicts] == [("sound", [1]), ("copied", [1])]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["é tasks.jsonl", "--visible", "!"], "visible"),
        (["é tasks.jsonl", "--set", "policy=oracle"], "does not apply to validation"),
        (["é tasks.jsonl", "--set", "tracking.tensorboard=true"], "does not apply to validation"),
    ],
)
def test_bad_input_gets_one_line(here, arguments, message):
    result = validate(here, *arguments)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1) and message in result.stderr


def test_new_fills_an_empty_folder_and_never_overwrites(tmp_path):
    (folder := tmp_path / "my task").mkdir()
    assert (
        "envfarm task validate 'my task'" in envfarm("task", "new", "my task", cwd=tmp_path).stdout
    )
    (folder / "instruction.md").write_text("Mine.")
    for path in (folder, folder / "task.toml"):
        with pytest.raises(InputError, match="already exists"):
            scaffold(path, "node")
    assert (folder / "instruction.md").read_text() == "Mine."


@pytest.mark.parametrize(
    ("template", "image", "message"),
    [("pyhton", None, "python"), ("dockerfile", "node", "--image"), (None, "nod", "--image")],
)
def test_new_writes_nothing_for_bad_input(tmp_path, template, image, message):
    with pytest.raises(InputError, match=message):
        scaffold(tmp_path / "task", template, image)
    assert not any(tmp_path.iterdir())


def test_new_brings_a_dockerfile_along_with_its_context(tmp_path):
    files = {"Dockerfile": "FROM envfarm/python\nCOPY data /opt\n", "data": "x"}
    project = write_files(tmp_path / "project", files)
    scaffold(project / "task", image=str(project / "Dockerfile"))
    [(_, task)] = load_tasks(str(project / "task"))
    assert task.image == str(project / "task/image/Dockerfile")
    assert sorted(path.name for path in (project / "task/image").iterdir()) == sorted(files)


# The tutorial covers the default template.
@pytest.mark.vm
@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("template", ["python", "shell", "node", "dockerfile"])
def test_every_template_validates_and_passes_the_audit(tmp_path, template):
    scaffold(tmp_path / "task", template)
    for verb in ("validate", "audit"):
        result = envfarm("task", verb, "task", "--backend", "process", cwd=tmp_path)
        assert result.returncode == 0, result.stdout + result.stderr
        assert "Not checked" not in result.stdout and "Warning" not in result.stdout
