"""`envfarm regrade` from the outside."""

import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from envfarm.runs.labels import Agreement, Labels
from json_support import read_json_output
from support import BUGGY, FIXED, ROOT, add_task_folder, envfarm, read_rows, write_files

pytestmark = [pytest.mark.vm, pytest.mark.usefixtures("sandboxes")]

# Episodes 0 and 1 are right. 1 and 2 are tidy, and the others leave a file behind.
POLICY = f"""
import itertools
from envfarm.policy.protocol import Call
from envfarm.policy.scripted import NoopPolicy, Playback

class Four(NoopPolicy):
    numbers = itertools.count()

    def converse(self, prompt):
        number = next(self.numbers)
        code = {FIXED!r} if number < 2 else {BUGGY!r}
        fix = Call("write_file", dict(path="calc.py", content=code))
        mess = Call("shell", dict(command="touch $'\\\\xff.lock'"))
        return Playback([[fix] if number in (1, 2) else [fix, mess]])
"""
TIDY = '\n[[graders]]\ntype = "diff"\nprotected = ["*.lock"]\n'
RECIPE = 'suite = "bookworm"\npackages = ["make"]'
IDS = [f"eval-00000-00{n}" for n in range(4)]


@pytest.fixture(scope="module")
def original(tmp_path_factory, sandboxes):
    folder = write_files(tmp_path_factory.mktemp("original"), {"four.py": POLICY})
    add_task_folder(folder / "add")
    options = ["--group-size", 4, "--backend", "process", "--set", "concurrency=1", "--out", "run"]
    result = envfarm("run", "--tasks", "add", "--policy", "four.py:Four", *options, cwd=folder)
    assert result.returncode == 0, result.stderr
    (folder / "four.py").unlink()
    return folder


@pytest.fixture
def here(original, tmp_path):
    return shutil.copytree(original, tmp_path / "my work")


def append(path, text):
    path.write_text(path.read_text() + text)


def regrade(here, *arguments):
    return envfarm("regrade", "run", "--tasks", "add", *arguments, cwd=here)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_unchanged_graders_move_nothing(here):
    result = envfarm("regrade", here / "run")
    assert result.returncode == 0 and "4 episodes regraded: 0 moved" in result.stdout


def test_changed_graders_show_what_moved_and_the_old_scores_stay(here):
    before = contents(here / "run")
    append(here / "add/task.toml", TIDY)
    result = regrade(here)
    assert result.returncode == 0, result.stderr
    assert "2 moved (1 up, 1 down)" in result.stdout and "in 1 of 1 group" in result.stdout
    assert f"{IDS[0]}  add   1.000 -> 0.500  diff absent -> 0" in result.stdout
    rows = read_rows(here / "run/regrades/001/episodes.jsonl")
    assert [(r["old_reward"], r["reward"]) for r in rows] == [(1, 0.5), (1, 1), (0, 0.5), (0, 0)]
    assert before.items() <= contents(here / "run").items()
    assert "regrades/002" in regrade(here).stdout


def test_labels_give_each_criterions_agreement(here):
    append(here / "add/task.toml", TIDY)
    labels = [
        {"episode": id_, "criterion": " Protected", "met": met, "note": ""}
        for id_, met in zip(IDS, [False, True, True, True], strict=True)
    ]
    labels.append({"episode": IDS[0], "criterion": "protectd", "met": True})
    write_files(here, {"labels.jsonl": "\ufeff" + "\r\n\r\n".join(map(json.dumps, labels))})
    lines = regrade(here, "--labels", "labels.jsonl").stdout.splitlines()
    assert ["Protected", "4", "0.75", "0.50", "0", "1", IDS[3]] in [line.split() for line in lines]
    assert "1 label of 'protectd' had no verdict; did you mean 'protected'?" in lines


def test_json_has_the_moves_and_the_agreement(here):
    append(here / "add/task.toml", TIDY)
    write_files(here, {"labels.jsonl": label(criterion="protected", met=True)})
    report = read_json_output(regrade(here, "--labels", "labels.jsonl", "--json"))
    tally = {"compared": 4, "up": 1, "down": 1, "before": 0.5, "after": 0.5}
    move = {"id": IDS[0], "task": "add", "before": 1, "after": 0.5, "causes": ["diff absent -> 0"]}
    assert report.pop("largest")[0] == move
    counts = {"labels": 1, "compared": 1, "ambiguous": 0, "wrongly_met": 0, "missed": 1}
    agreement = {"criterion": "protected", "agreement": 0, "kappa": 0, "disagreeing": IDS[:1]}
    assert report == tally | {
        "scores": str(here / "run/regrades/001"),
        "tasks": [{"task": "add"} | tally],
        "groups": 1,
        "reordered_groups": 1,
        "recovered": 0,
        "errors": [],
        "left_out": [],
        "labels": [counts | agreement],
    }


def test_a_label_that_fits_two_checks_must_name_its_grader(here):
    append(here / "add/task.toml", TIDY + TIDY.replace("lock", "py"))
    rows = label(criterion="protected") + label(episode=IDS[1], criterion="graders[2].protected")
    write_files(here, {"labels.jsonl": rows})
    output = regrade(here, "--labels", "labels.jsonl").stdout
    assert "name one of graders[1].protected, graders[2].protected" in output
    rows = [line.split()[:3] for line in output.splitlines()]
    assert ["graders[2].protected", "1", "0.00"] in rows


def test_what_set_up_made_is_stored_with_the_submission(tmp_path):
    settings = 'setup = ["seq 9 >>calc.py"]\n[[graders]]\ntype = "diff"\nmax_lines = 10\n'
    task = add_task_folder(tmp_path / "add", settings)
    run = ["--policy", "oracle", "--backend", "process", "--out", "run"]
    assert "mean reward  0.000" in envfarm("run", "--tasks", "add", *run, cwd=tmp_path).stdout
    assert "\n-9\n" in (tmp_path / f"run/submissions/{IDS[0]}.diff").read_text()
    for limit, moved in ((10, 0), (11, 1)):
        write_files(task, {"task.toml": settings.replace("10", str(limit))})
        assert f"regraded: {moved} moved" in regrade(tmp_path).stdout


def test_a_graders_errors_fail_the_regrade_and_a_later_one_recovers_them(here):
    broken = f'\n[[graders]]\ntype = "{ROOT}/tests/plugins_for_tests.py:Faulty"\nfault = "raise"\n'
    settings = (here / "add/task.toml").read_text()
    append(here / "add/task.toml", broken)
    quick = ["--set", "errors.retries=0"]
    result = regrade(here, *quick)
    assert result.returncode == 1 and "4 x error" in result.stdout and "\x1b" not in result.stdout
    run = ["run", "--tasks", "add", "--policy", "oracle", "--backend", "process", "--out", "failed"]
    assert envfarm(*run, *quick, cwd=here).returncode == 1
    write_files(here, {"add/task.toml": settings})
    assert "1 had ended in error, and now" in envfarm("regrade", "failed", cwd=here).stdout
    assert read_rows(here / "failed/regrades/001/episodes.jsonl")[0]["reward"] == 1


def test_a_run_of_format_1_can_be_regraded(tmp_path):
    run = shutil.copytree(ROOT / "tests/stored/run-1", tmp_path / "run")
    name = read_rows(run / "episodes.jsonl")[0]["task"]
    task = {"name": name, "instruction": "-", "graders": [{"type": "diff", "max_files": 1}]}
    write_files(tmp_path, {"tasks.jsonl": json.dumps(task)})
    result = envfarm("regrade", run, "--tasks", tmp_path / "tasks.jsonl", "--backend", "process")
    assert "mean reward  0.500 -> 1.000" in result.stdout, result.stderr


def label(**fields):
    return json.dumps({"episode": IDS[0], "criterion": "c", "met": True} | fields) + "\n"


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"add/workspace/new.py": ""}, "the task's workspace has changed"),
        ({"add/task.toml": 'setup = ["true"]' + TIDY}, "the task's setup or a service has changed"),
        (
            {"add/task.toml": 'image = "own.toml"' + TIDY, "add/own.toml": RECIPE},
            "the task's image has changed",
        ),
        ({"add/task.toml": 'carry = "disk"' + TIDY}, 'only carry = "files"'),
        ({"add/task.toml": 'carry = "live"' + TIDY}, "process cannot make one"),
        ({"run/run.json": '{"format": 2}'}, "run.json: format: 2 needs a newer envfarm"),
        ({f"run/submissions/{IDS[3]}.json": "{"}, f"{IDS[3]}.json: not valid JSON"),
        ({"labels.jsonl": label(episode="x")}, "labels.jsonl:1: episode: the run has no 'x'"),
        ({"labels.jsonl": label(met="maybe")}, "labels.jsonl:1: met: should be a valid boolean"),
        ({"labels.jsonl": label() + label(met=False)}, "labels.jsonl:2: met: contradicts"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(here, files, message):
    write_files(here, {"labels.jsonl": label()} | files)
    result = regrade(here, "--labels", "labels.jsonl")
    assert result.returncode == 2 and message in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr and not (here / "run/regrades").exists()


@given(st.lists(st.tuples(st.booleans(), st.booleans()), min_size=1))
def test_kappa_is_agreement_beyond_chance(pairs):
    agreement = Agreement("c")
    agreement.pairs.update(pairs)
    labelled, judged = (sum(side) / len(pairs) for side in zip(*pairs, strict=True))
    chance = labelled * judged + (1 - labelled) * (1 - judged)
    expected = pytest.approx((agreement.rate - chance) / (1 - chance)) if chance < 1 else None
    assert agreement.kappa == expected


def test_a_criterion_is_the_same_however_its_accents_are_encoded(tmp_path):
    rows = label(criterion="caf\u00e9") + label(episode=IDS[1], criterion="CAFE\u0301")
    write_files(tmp_path, {"labels.jsonl": rows})
    [agreement] = Labels(tmp_path / "labels.jsonl", IDS).agreements.values()
    assert agreement.labels == 2
