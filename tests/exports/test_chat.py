import json
import subprocess
import sys

import pytest

from envfarm.config import Sampling
from envfarm.episode import Segment, Turn
from envfarm.formats.corpus import load_corpus
from envfarm.policy.scripted import NoopPolicy
from envfarm.runs.rows import Phase
from envfarm_trainer.conversation import TokenConversation
from exports.samples import (
    SEEN,
    STORED,
    TOOLS,
    call,
    context,
    episode,
    export_to,
    exported_rows,
    long_episode,
    nasty_episode,
)
from support import add_task, envfarm, read_rows, run_group

LOAD = """
import datasets, json, sys
rows = datasets.load_dataset("json", data_files=sys.argv[1], split="train", chunksize=4096)
print(json.dumps(list(rows)))
"""


def said(row):
    return [(message["role"], message["content"]) for message in row["messages"]]


def test_a_row_is_one_context_as_the_model_saw_it(tmp_path, run_of):
    first, second = exported_rows(tmp_path, run_of([long_episode()]), "chat")
    assert said(first) == [
        *[("system", "Be brief."), ("user", "Fix add."), ("assistant", "Hmm.")],
        *[("user", "Call a tool."), ("assistant", "<tool_call>{"), ("tool", "Error: not JSON")],
        *[("tool", "a.py"), ("assistant", ""), ("user", "Sum up."), ("assistant", "I read it.")],
    ]
    assert said(second)[1:] == [("user", "Go on."), ("assistant", ""), ("tool", "Submitted.")]
    assert (first["id"], second["context"], json.loads(second["tools"])) == (second["id"], 1, TOOLS)
    messages = first["messages"]
    assert messages[2]["reasoning_content"] == "Where to start?"
    assert [c["id"] for c in messages[4]["tool_calls"]] == [
        m["tool_call_id"] for m in messages[5:7]
    ]
    assert len(load_corpus([str(tmp_path / "out.jsonl")]).transcripts) == 2


def test_a_malformed_call_that_is_in_the_text_is_not_made_twice(tmp_path, run_of):
    segment = Segment(token_ids=[1], loss_mask=[True], logprobs=[0], versions=[0])
    run = run_of([long_episode().model_copy(update={"segments": [segment]})])
    messages = exported_rows(tmp_path, run, "chat")[0]["messages"]
    assert [made["function"]["name"] for made in messages[4]["tool_calls"]] == ["shell"]
    assert messages[5] == {"role": "tool", "content": "Error: not JSON"}


def test_an_older_runs_contexts_are_rebuilt_and_it_says_what_they_lack(tmp_path, run_of):
    run = run_of([long_episode().model_copy(update={"contexts": []})])
    assert export_to(tmp_path / "out.jsonl", run, "chat").caveats == {"no_prompt": 1}
    first, second = read_rows(tmp_path / "out.jsonl")
    assert said(first)[0] == ("user", "Fix add.") and "almost full" in said(first)[-2][1]
    opening = said(second)[0][1]
    assert opening.startswith("Fix add.") and "I read it." in opening and opening.endswith("long")


def test_errors_and_pruned_episodes_are_counted_and_held_out_ones_named(tmp_path, run_of):
    run = run_of([episode(), episode(), episode(None), episode(0.0)], phase=Phase.HELDOUT)
    (run / "transcripts/heldout-00000-001.json").unlink()
    assert export_to(tmp_path / "out.jsonl", run, "chat").as_json() == {
        "episodes": 2,
        "filtered_out": 0,
        "left_out": {"no_transcript": 1, "error": 1},
        "caveats": {"heldout": 2},
    }


def test_mid_training_reads_whatever_a_transcript_holds(tmp_path, run_of):
    exported_rows(tmp_path, run_of([nasty_episode()]), "chat")
    [messages] = load_corpus([str(tmp_path / "out.jsonl")]).transcripts
    arguments = messages[2]["tool_calls"][0]["function"]["arguments"]
    assert [arguments[key] for key in (SEEN, "nan", "big", "third")] == [SEEN, None, 2**70, 1 / 3]


@pytest.mark.heavy
def test_datasets_loads_every_row_as_it_was_written(tmp_path, run_of, monkeypatch):
    """Its first chunk has no call, no reasoning and no tools, from which to learn their types."""
    silent = episode(0.0, turns=[Turn(text="Hmm.")], contexts=[context(tools=[])])
    mixed = [episode(turns=[Turn(tool_calls=[call(x=x)])]) for x in (1, "1", [1], {"y": None})]
    run = run_of([*[silent] * 40, *mixed, episode(0.5), long_episode(), nasty_episode()])
    rows = exported_rows(tmp_path, run, "chat")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    loaded = subprocess.check_output([sys.executable, "-c", LOAD, tmp_path / "out.jsonl"])
    assert json.loads(loaded) == rows


@pytest.mark.heavy
def test_midtrain_trains_on_an_export(tmp_path, run_of):
    export_to(tmp_path / "new.jsonl", run_of([long_episode(), nasty_episode()]), "chat")
    export_to(tmp_path / "old.jsonl", STORED / "run-1", "chat")
    data = ("--data", "new.jsonl", "--data", "old.jsonl", "--set", "midtrain.threads=1")
    result = envfarm("midtrain", *data, "--steps", 2, "--out", "model", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "model/model.safetensors").exists()


class Dictated(NoopPolicy):
    """The token-level conversation, template and tokenizer, with these turns for a model."""

    sampling, routed_layers = Sampling(turn_tokens=100), 0

    def __init__(self, *turns):
        from envfarm_trainer.chat import ChatFormat
        from trainer.tiny import tokenizer

        self.chat, self._tokenizer = ChatFormat(tokenizer(), "tiny"), tokenizer()
        self._turns = iter(turns)

    def converse(self, prompt):
        return TokenConversation(self, prompt)

    def context_tokens(self, at_most):
        return at_most

    async def call(self, function, *arguments):
        return function(*arguments)

    async def complete(self, turn):
        ids = [*self._tokenizer.encode(next(self._turns)), self.chat.end_of_turn]
        turn.token_ids, turn.logprobs, turn.versions = ids, [0.0] * len(ids), [0] * len(ids)
        turn.stopped = True

    def release(self, rollout):
        pass


@pytest.mark.vm
async def test_rows_tokenise_to_the_ids_of_their_rollout(sandboxes, tmp_path, run_of):
    policy = Dictated(
        "Hmm.",
        '<tool_call>{"name": "submit", "x": 1}</tool_call>',
        'Next.\n<tool_call>{"name": "read_file", "arguments": {"path": "long"}}</tool_call>',
        "I read it.",
        '<tool_call>{"name": "submit", "arguments": {}}</tool_call>',
    )
    task = add_task(workspace={"calc.py": "", "long": "x" * 1500})
    group = await run_group(sandboxes, task, policy, limits={"tokens": 1200, "summary_tokens": 50})
    exported_rows(tmp_path, run_of(group.episodes), "chat")
    transcripts = load_corpus([str(tmp_path / "out.jsonl")]).transcripts
    segments = group.episodes[0].segments
    assert len(segments) == 2
    assert [policy.chat.transcript(each, each[0]["tools"]) for each in transcripts] == [
        (segment.token_ids, segment.loss_mask) for segment in segments
    ]
