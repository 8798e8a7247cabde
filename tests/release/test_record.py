"""The release folder, and the decisions that need no server."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from controller.world import World
from envfarm.errors import InputError
from envfarm.release import line
from envfarm.release.line import Turn, Verdict
from envfarm.runs.handover import hand_over, standing
from envfarm.runs.releases import DECISIONS, GATES, Decision, Stage, Standing, deciding
from json_support import read_json_output
from support import ROOT, envfarm, write_files

STORED = ROOT / "tests/stored/release-1"
FILES = {"config.json": "{}", "model.safetensors": "weights", "trainer/state.json": "{}"}


@pytest.fixture
def checkpoint(tmp_path):
    return write_files(tmp_path / "step 1", FILES)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "my releases"


def record(*stages, against="base"):
    made = (
        Decision(candidate=f"{number}-m", stage=stage, reason="", against=against)
        for number, stage in enumerate(stages, 1)
    )
    return Standing(ROOT, made)


def test_a_record_of_format_1_opens():
    found = standing(STORED)
    assert [*found.fates.values()] == [Stage.REJECTED, Stage.ROLLED_BACK, Stage.PROMOTED]
    assert found.current == "0003-better" and found.latest["0001-damaged"].evidence[0].high < -0.1


def test_a_newer_record_is_refused(folder):
    write_files(folder, {DECISIONS: '{"format": 2}\n'})
    with pytest.raises(InputError, match=f"{DECISIONS}:1: format: 2 needs a newer envfarm"):
        standing(folder)


def test_a_candidate_outlives_its_checkpoint_and_has_no_optimiser_state(folder, checkpoint):
    id_ = hand_over(folder, checkpoint, "../a\x1b b/é")
    shutil.rmtree(checkpoint)
    files = {file.name: file.read_text() for file in standing(folder).checkpoint(id_).iterdir()}
    assert (id_, files) == ("0001-..-a-b", {"config.json": "{}", "model.safetensors": "weights"})


def test_of_many_that_come_at_once_only_the_newest_waits_or_takes_room(folder, checkpoint):
    with ThreadPoolExecutor() as pool:
        ids = sorted(pool.map(lambda name: hand_over(folder, checkpoint, name), "abcd"))
    found = standing(folder)
    assert (found.at(Stage.SUPERSEDED), found.at(Stage.WAITING)) == (ids[:-1], ids[-1:])
    assert [path.name for path in (folder / "candidates").iterdir()] == ids[-1:]


def test_what_a_kill_leaves_is_cleared_away(folder, checkpoint):
    first = hand_over(folder, checkpoint, "a")
    write_files(folder, {".incoming/model/half": "", "candidates/0002-unrecorded/model/x": ""})
    with (folder / DECISIONS).open("a") as file:
        file.write('{"format": 1, "candid')
    assert [*standing(folder).fates] == [first]
    second = hand_over(folder, checkpoint, "b")
    assert [*standing(folder).fates] == [first, second]
    assert not any(path.name in ("half", "x") for path in folder.rglob("*"))


def test_a_folder_of_something_else_is_left_alone(checkpoint):
    with pytest.raises(InputError, match="not empty, and not a release folder"):
        hand_over(checkpoint, checkpoint, "a")
    assert len([*checkpoint.iterdir()]) == 3


def test_a_candidate_starts_again_when_the_current_model_changes():
    assert line.turn_in(record(Stage.SHARING, Stage.WAITING)) == Turn("1-m", Stage.SHARING, "base")
    assert line.turn_in(record(Stage.SHARING, against="0-m")) == Turn("1-m", Stage.WAITING, "base")


def test_a_candidate_that_is_held_up_keeps_its_turn_until_a_newer_one_comes():
    turn, stalled = Turn("1-m", Stage.EVALUATING, "base"), Verdict("stalled", "no farm")
    assert line.after(turn, stalled, record(turn.stage), GATES).stage is Stage.EVALUATING
    crowded = record(turn.stage, Stage.WAITING)
    assert line.after(turn, stalled, crowded, GATES).stage is Stage.SUPERSEDED


def test_a_candidate_that_keeps_taking_the_server_down_is_given_up():
    turn, decisions = Turn("1-m", Stage.SHARING, "base"), []
    for _ in range(4):
        found = Standing(ROOT, decisions)
        decisions.append(line.after(turn, line.on_starting(turn, found), found, GATES))
    assert [each.stage for each in decisions] == [*[Stage.SHARING] * 3, Stage.UNDECIDED]


def test_only_the_newest_old_candidates_are_kept():
    found = record(*[Stage.PROMOTED] * 3, Stage.REJECTED, Stage.UNDECIDED, Stage.SHARING)
    assert line.obsolete(found, keep=1) == {"1-m", "4-m"}


def test_a_rollback_keeps_the_files_of_the_model_that_it_undoes():
    found = record(Stage.PROMOTED, Stage.REJECTED)
    undone = Standing(ROOT, [*found.decisions, line.withdrawal(found, None)])
    assert line.obsolete(undone, keep=1) == {"2-m"}


def test_a_rollback_never_guesses():
    both = record(Stage.PROMOTED, Stage.PROMOTED, Stage.SHARING)
    assert line.withdrawal(both, "2-m").candidate == "2-m"
    for found, id_, cause in [
        (both, None, r"name the one to roll back: 2-m \(promoted\), 3-m \(sharing\)"),
        (both, "1-m", "'1-m' is neither current nor in the gates"),
        (record(Stage.REJECTED), None, "nothing to roll back"),
    ]:
        with pytest.raises(InputError, match=cause):
            line.withdrawal(found, id_)


class Saving(World):
    def __init__(self, run):
        super().__init__()
        self.checkpoints, self.path = self, lambda step: run / f"checkpoints/step-{step}"

    async def add_checkpoint(self, step, save):
        write_files(self.path(step), FILES if step != 4 else {"README": ""})


async def test_training_hands_each_checkpoint_over_and_outlives_a_failure(tmp_path, folder, caplog):
    world = await Saving(tmp_path / "run").train(steps=6, checkpoint_every=2, hand_over=f"{folder}")
    assert [*standing(folder).fates] == ["0001-run-step-2", "0002-run-step-6"]
    assert len(world.metrics) == 6 and "step-4 was not handed over" in caplog.text


@pytest.mark.heavy
def test_the_commands_work_with_no_server(folder, checkpoint):
    ids = []
    for _ in range(2):
        submitted = envfarm("release", "submit", folder, checkpoint)
        assert f"No server is using {folder}" in submitted.stderr
        ids.append(submitted.stdout.strip())
        with deciding(folder) as (_, decisions):
            decisions.append(Decision(candidate=ids[-1], stage=Stage.PROMOTED, reason="\x1b[2J"))
    (checkpoint / "model.safetensors").write_text("saved over")
    assert (standing(folder).checkpoint(ids[0]) / "model.safetensors").read_text() == "weights"

    (first := standing(folder).home(ids[0])).rename(folder / "aside")
    refused = envfarm("release", "rollback", folder)
    assert refused.returncode == 2 and f"the files of {ids[0]} are gone" in refused.stderr
    (folder / "aside").rename(first)
    result = read_json_output(envfarm("release", "rollback", folder, "--json"))
    assert result == {"rolled_back": "0002-step-1", "current": "0001-step-1"}

    report = read_json_output(envfarm("release", "status", folder, "--json"))
    assert report["candidates"] == {ids[0]: "promoted", ids[1]: "rolled_back"}
    assert "rollback" in json.dumps(report["decisions"][-1])
    assert "\x1b" not in envfarm("release", "status", folder).stdout
    (checkpoint / "model.safetensors").unlink()
    for words in (["status", checkpoint], ["submit", folder, checkpoint]):
        result = envfarm("release", *words)
        assert (result.returncode, result.stderr.count("\n")) == (2, 1)
