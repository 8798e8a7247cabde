"""Reading a record for a replay. Nothing here starts a VM."""

import sys

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from envfarm import TaskSet
from envfarm.cli import main
from envfarm.config import RunConfig
from envfarm.controller.replay_calls import compare, steps_of
from envfarm.controller.replay_models import patched
from envfarm.controller.replay_record import find_task
from envfarm.episode import Episode, Status, Stop, ToolCall, Turn
from envfarm.harness.apply.merge import merge
from envfarm.harness.apply.report import report
from envfarm.harness.summary import handovers
from envfarm.harness.tool import capped
from envfarm.runs.rows import Phase, read_episodes
from replay.recording import ID, edit, store
from support import add_task


def call(output="", tool="shell", **fields):
    return ToolCall(**{"tool": tool, "args": {"command": "x"}, "output": output} | fields)


def episode(*turns, **fields):
    turns = [Turn(tool_calls=calls) if calls else Turn(is_summary=True) for calls in turns]
    return Episode(id=ID, task="add", status=Status.TRUNCATED, turns=turns, **fields)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    lost = [call("Error: the machine \x1b[2Jstopped.", failed=True)]
    lost.append(call("Error: not run, because the episode has ended.", failed=True))
    wreck = episode([call()], lost, stop=Stop.GUEST_LOST, forfeit="the machine \x1b[2Jstopped")
    store(folder, add_task(), wreck).rename(folder / "wrecked")
    pruned = store(folder, add_task(), episode(), keep={"transcripts": "none"})
    edit(
        pruned.rename(folder / "pruned") / "run.json", lambda facts: facts.update(status="running")
    )
    store(folder, add_task(), episode(), tasks=str(folder / "gone")).rename(folder / "lost")
    store(folder, add_task(), episode([call()], [call()]))
    TaskSet([add_task(name="other")]).save(folder / "others")
    return folder


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (f"runn {ID}", "runn: no such run; did you mean 'run'?"),
        (f"tasks {ID}", "tasks: not a run directory, as it has no run.json"),
        (f"{ID} run", "the run comes first"),
        ("run", f"as in: envfarm shell run {ID}"),
        (f"run/transcripts/{ID}.json --turn 1", f"as in: envfarm shell run {ID}"),
        (f"run run2/submissions/{ID}.diff", f"did you mean '{ID}'?"),
        (f"run {ID.upper()}", f"did you mean '{ID}'?"),
        ("run evl_0_0", f"did you mean '{ID}'?"),
        ("run eval-00000", f"did you mean '{ID}'?"),
        ("run add", f"did you mean '{ID}'?"),
        ("run eval-00000-001", "no episode is called 'eval-00000-001'; episodes.jsonl has only"),
        ("pruned eval-00001-000", "a live run records an episode when its group is graded"),
        (f"pruned {ID}", "keep.transcripts did not keep"),
        (f"run {ID} --turn 3", f"from 0, the start of {ID}, to 2, its end (got 3)"),
        (f"run {ID} --turn -1", "(got -1)"),
        (f"run {ID} --turn last", "--turn"),
        (f"run {ID} --backend qmu", "did you mean 'qemu'?"),
        (f"run {ID} --task add", "an episode has only one"),
        (f"run {ID} ls", "a command goes after --"),
        (f"run {ID} --tasks others", "no task has that name"),
        (f"lost {ID}", "gone: no such file or directory; if it has moved, pass --tasks PATH"),
        (f"wrecked {ID}", r"wrecked in turn 1: the machine \x1b[2Jstopped; pass --turn 1"),
        ("tasks --turn 1", "need a RUN and an EPISODE"),
    ],
)
def test_bad_input_gets_one_line(arguments, message, runs, monkeypatch, capsys):
    monkeypatch.chdir(runs)
    monkeypatch.setattr(sys, "argv", ["envfarm", "shell", *arguments.split()])
    with pytest.raises(SystemExit) as ending:
        main()
    [line] = capsys.readouterr().err.splitlines()
    assert ending.value.code == 2 and message in line


def test_the_task_is_told_from_its_namesakes(tmp_path):
    sets = {name: tmp_path / f"{name}.jsonl" for name in ("first", "second", "heldout")}
    for name, path in sets.items():
        TaskSet([add_task(instruction=name)]).save(path)
    mix = [{"tasks": str(path)} for path in (tmp_path / "gone", sets["first"], sets["second"])]
    training = {"train": {}, "group_size": 2, "heldout": {"tasks": str(sets["heldout"])}}
    config = RunConfig.model_validate({"mix": mix, "policy": "-"} | training)
    [row] = read_episodes(store(tmp_path, add_task(instruction="second"), episode()))
    assert find_task(config, row)[1].instruction == "second"
    held_out = row.model_copy(update={"phase": Phase.HELDOUT})
    assert find_task(config, held_out)[1].instruction == "heldout"


@pytest.mark.parametrize("lines", [30, 9000])
def test_output_that_a_summary_shortened_is_compared_as_far_as_it_goes(lines):
    whole = call(capped("".join(f"line {n}\n" for n in range(lines))))
    for _, [shown] in handovers("Fix it.", "", [whole]):
        [step] = steps_of(episode([shown], []), False)
        assert compare(step, whole) is None
        assert bool(compare(step, call(f"L{whole.output[1:]}"))) == bool(shown.output)


def test_a_plugins_failure_that_a_summary_hid_is_played_unless_it_may_be_malformed():
    hidden = [call(tool="mine", failed=True), call(tool="mine", failed=True, args={})]
    assert [step.recorded for step in steps_of(episode(hidden, []), False)] == hidden[:1]


@pytest.mark.parametrize(
    ("old", "new", "is_in_times_only"),
    [
        ("1 passed in 0.12s", "1 passed in 3.4s", True),
        ("root 12 Dec 31 23:59 a.py", "root 12 Jan  1 00:01 a.py", True),
        ("2026-01-02T03:04:05.678 up", "2026-02-03T13:14:15.000 up", True),
        ("1 passed in 0.12s", "1 failed in 0.12s", False),
        ("at 12:00\nthen", "at 12:01", False),
    ],
)
def test_times_are_told_from_other_differences(old, new, is_in_times_only):
    [step] = steps_of(episode([call(old)]), False)
    assert compare(step, call(new)).is_in_times_only == is_in_times_only


def test_a_long_line_is_shown_where_it_differs():
    [step] = steps_of(episode([call(f"{'x' * 999}old{'x' * 999}")]), False)
    difference = compare(step, call(f"{'x' * 999}new{'x' * 999}"))
    assert "old" in difference.recorded and "new" in difference.replayed
    assert len(difference.recorded) < 100


@settings(max_examples=25)
@given(st.lists(st.tuples(st.integers(0, 14), st.integers(0, 14), st.booleans()), max_size=2))
def test_the_report_of_a_merge_and_its_sketch_give_the_merged_file(edits):
    assume(edits and all(removed or added for removed, added, _ in edits))
    old, marker = [f"old line {n}" for n in range(60)], "# ... existing code ..."
    sketch = [marker]
    for start, (removed, added, is_long) in zip((5, 35), edits, strict=False):
        new = [f"fresh {start} {n}" + " z" * 90 * is_long for n in range(added)]
        end = start + removed
        sketch += [*old[start - 3 : start], *new, *old[end : end + 3], marker]
    text, sketch = "\n".join(old) + "\n", "\n".join(sketch)
    merged = merge("a.txt", text.encode(), sketch)
    assert patched(text, sketch, report("a.txt", merged)) == merged.data.decode()
