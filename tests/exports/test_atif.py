import json

import pytest
from atif import Trajectory

from envfarm.episode import Segment, Turn
from envfarm.runs.reader import read_transcript
from exports.samples import SEEN, STORED, TOOLS, episode, export_to, long_episode, nasty_episode


def validated(tmp_path, run):
    export_to(tmp_path / "out.jsonl", run, "atif")
    lines = (tmp_path / "out.jsonl").read_text().splitlines()
    return [*map(Trajectory.model_validate_json, lines)]


def test_calls_feedback_and_a_summary_each_have_their_place(tmp_path, run_of):
    [trajectory] = validated(tmp_path, run_of([long_episode()]))
    steps = trajectory.steps
    assert [(step.source, step.message) for step in steps] == [
        *[("system", "Be brief."), ("user", "Fix add."), ("agent", "Hmm.")],
        *[("user", "Call a tool."), ("agent", "<tool_call>{"), ("agent", "")],
        *[("user", "Sum up."), ("agent", "I read it."), ("system", "A new context begins.")],
        ("agent", ""),
    ]
    assert (trajectory.agent.model_name, trajectory.agent.tool_definitions) == ("model", TOOLS)
    assert steps[2].reasoning_content == "Where to start?"
    [made], (refusal, listing) = steps[4].tool_calls, steps[4].observation.results
    assert (made.arguments, listing.content) == ({"command": "ls"}, "a.py")
    assert listing.source_call_id == made.tool_call_id
    assert refusal.source_call_id is None and refusal.extra["malformed"]
    assert steps[8].extra == {"context_management": {"type": "compaction", "boundary": "replace"}}
    assert [result.content for result in steps[8].observation.results] == ["Be brief.", "Go on."]
    assert trajectory.extra["reward"] == trajectory.extra["grades"][0]["score"]["value"] == 1


def test_an_older_run_has_each_turns_tokens(tmp_path):
    trajectory, _ = validated(tmp_path, STORED / "run-1")
    stored = read_transcript(STORED / "run-1", trajectory.trajectory_id, with_tokens=True)
    [segment], metrics = stored.episode.segments, [step.metrics for step in trajectory.steps[1:]]
    assert trajectory.steps[0].message == stored.instruction and len(metrics) == 3
    assert metrics[-1].prompt_token_ids + metrics[-1].completion_token_ids == segment.token_ids
    sampled = [p for p, is_own in zip(segment.logprobs, segment.loss_mask, strict=True) if is_own]
    assert [p for each in metrics for p in each.logprobs] == sampled


def test_errors_and_what_json_cannot_hold_are_valid_too(tmp_path, run_of):
    segment = Segment(
        token_ids=[1, 2], loss_mask=[False, True], logprobs=[0, float("nan")], versions=[-1, 0]
    )
    unsure = episode(turns=[Turn(sampled_tokens=1)], segments=[segment])
    broken = episode(None, turns=[], contexts=[], error="x" * 400)
    nasty, unsure, broken = validated(tmp_path, run_of([nasty_episode(), unsure, broken]))
    [made] = nasty.steps[-1].tool_calls
    assert made.function_name == made.arguments[SEEN] == SEEN and made.arguments["nan"] is None
    metrics = unsure.steps[-1].metrics
    assert (metrics.completion_token_ids, metrics.logprobs) == ([2], None)
    assert broken.steps and (broken.extra["reward"], broken.extra["error"]) == (None, "x" * 400)


def test_a_script_is_marked_as_no_model(tmp_path, run_of):
    [trajectory] = validated(tmp_path, run_of([episode()], policy="oracle"))
    assert (trajectory.agent.model_name, trajectory.steps[-1].llm_call_count) == (None, 0)


@pytest.mark.parametrize(("reward", "count"), [("0.5", 0), ("1", 1), ("0", 2), ("0..1", 3)])
def test_a_json_file_is_one_trajectory_or_an_array(tmp_path, run_of, reward, count):
    run = run_of([episode(0.0), episode(1.0), episode(0.0)])
    export_to(tmp_path / "out.JSON", run, "atif", reward=reward)
    value = json.loads((tmp_path / "out.JSON").read_text())
    assert len([*map(Trajectory.model_validate, [value] if count == 1 else value)]) == count
