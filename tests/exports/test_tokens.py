import json
import re
import sys

import pytest

from envfarm.config import Train
from envfarm.episode import Group, Segment
from envfarm.errors import InputError
from envfarm_trainer.advantages import rollouts
from exports.samples import STORED, add_group, episode, export_to, exported_rows, make_run
from support import ROOT


def sampled(reward, logprob=-0.1, **fields):
    segment = Segment(
        token_ids=[5, 6], loss_mask=[False, True], logprobs=[0, logprob], versions=[-1, 3]
    )
    return episode(reward, segments=[segment, segment], **fields)


def test_the_segments_are_the_transcripts_own(tmp_path):
    rows = exported_rows(tmp_path, STORED / "run-1", "tokens")
    assert len(rows) == 2
    for row in rows:
        transcript = json.loads((STORED / f"run-1/transcripts/{row['id']}.json").read_text())
        assert row["segments"] == transcript["segments"] and row["segments"][0]["routes"]


@pytest.mark.parametrize("scaled", [False, True])
def test_the_advantage_is_the_trainers_whatever_the_filters_take(tmp_path, scaled):
    episodes = [sampled(1.0, training_reward=0.9), sampled(None), sampled(0.0), sampled(0.25)]
    settings = {"group_size": 4, "train": {"scale_by_deviation": scaled}}
    writer = make_run(tmp_path / "run", episodes[:2], [sampled(1.0)] * 4, **settings)
    first = {"text": "eval-00000"}
    assert exported_rows(tmp_path, writer.path, "tokens", **first)[0]["advantage"] is None
    add_group(writer, 0, episodes[2:], first=2)  # As a resume does.
    writer.finish("finished")
    rows = exported_rows(tmp_path, writer.path, "tokens", reward=">0", **first)
    trained = rollouts(
        [Group(id="-", task="add", episodes=episodes)], Train(scale_by_deviation=scaled)
    )
    assert [row["advantage"] for row in rows] == [trained[0].advantage, trained[2].advantage]


def test_a_policy_with_no_tokens_is_refused(tmp_path, run_of):
    with pytest.raises(InputError, match="1 with no tokens, which only hf:"):
        export_to(tmp_path / "out.jsonl", run_of([episode()]), "tokens")
    assert not (tmp_path / "out.jsonl").exists()


def test_log_probs_that_json_cannot_hold_are_never_altered(tmp_path, run_of):
    run = run_of([sampled(1.0), sampled(0.0, float("-inf"))])
    report = export_to(tmp_path / "out.jsonl", run, "tokens")
    assert (report.episodes, report.left_out) == (1, {"not_finite": 1})


@pytest.mark.heavy
def test_the_manuals_reader_reads_the_stored_sample(monkeypatch):
    [code] = re.findall(r'"read_tokens.py"\n(.*?)```', (ROOT / "docs/exports.md").read_text(), re.S)
    monkeypatch.setattr(sys, "argv", ["-", STORED / "export-1/tokens.jsonl"])
    exec(code, found := {})
    assert found["experts"].shape == (len(found["ids"]) - 1, 2, 2)
    assert set(found["experts"].flat) == {0, 1, 2, 3}
