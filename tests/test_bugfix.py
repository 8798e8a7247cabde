from collections import Counter
from pathlib import Path

import pytest

from envfarm.config import RunConfig
from envfarm.formats.corpus import load_corpus
from envfarm.inputs import read_toml
from envfarm.plugins import load_reference

TASKS = Path(__file__).parents[1] / "tasks"
SPLITS = ("heldout", "train", "transcripts")
FAMILIES, problems, train, heldout, decoy, blind_success = (
    load_reference(f"{TASKS}/bugfix.py:{name}")
    for name in ("FAMILIES", "problems", "train", "heldout", "decoy", "blind_success")
)


def passes(task, source):
    grader, namespace = task.graders[0].model_extra, {}
    try:
        exec(source, namespace)
        function = namespace[grader["function"].partition(":")[2]]
        return all(function(*case["args"]) == case["expect"] for case in grader["cases"])
    except Exception:
        return False


def test_the_splits_share_every_part_but_no_problem():
    everything = [problem for split in SPLITS for problem in problems(split)]
    assert len({(problem.path, problem.source) for problem in everything}) == len(everything)
    for part in ("family", "module", "function", "parameters"):
        values = [{id(getattr(p, part)) for p in problems(split)} for split in SPLITS]
        assert values[0] == values[1] == values[2]


def test_solutions_pass_and_bugs_fail():
    for task in [*train(), *heldout()]:
        (path,) = task.workspace
        assert passes(task, task.solution[path].data)
        assert not passes(task, task.workspace[path].data)


@pytest.mark.parametrize("split", SPLITS)
def test_the_bug_occurs_once_and_every_wrong_edit_fails(split):
    for problem in problems(split):
        assert problem.source.count(problem.family.bug) == 1
        task = problem.task()
        assert not any(passes(task, problem.edited(new)) for new in problem.family.wrong_fixes)


def test_no_edit_beats_the_stated_chance_level_blind():
    tasks = [(problem.task(), problem.source) for problem in problems("heldout")]
    edits = [(each.bug, new) for each in FAMILIES for new in (each.fix, *each.wrong_fixes)]
    wins = [sum(passes(task, source.replace(*edit)) for task, source in tasks) for edit in edits]
    assert max(wins) / len(tasks) == blind_success() == 1 / len(FAMILIES)


def test_the_instruction_does_not_give_the_family_away():
    for family in FAMILIES:
        own = {p.instruction for p in problems("transcripts") if p.family is family}
        assert own == {task.instruction for task in heldout()}


def test_a_decoy_is_rarely_of_the_same_family():
    same = [p.family.purpose in decoy(p.task()) for p in problems("heldout")]
    assert sum(same) / len(same) <= 1.5 * blind_success()


def test_the_right_edit_is_no_commoner_in_the_transcripts_than_each_wrong_one():
    corpus = load_corpus([f"{TASKS}/bugfix.py:transcripts"])
    edits = (
        messages[3]["tool_calls"][0]["function"]["arguments"] for messages in corpus.transcripts
    )
    counts = Counter((edit["old"], edit["new"]) for edit in edits)
    assert len(counts) == 3 * len(FAMILIES)
    assert len(set(counts.values())) == 1
    assert corpus.texts


def test_the_demo_config_is_valid():
    config = RunConfig.model_validate(read_toml(TASKS / "demo.toml"))
    assert config.train.steps * config.train.groups_per_step * config.group_size <= 450
