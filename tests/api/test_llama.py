"""SmolLM2 as the policy, served by llama.cpp, which parses its calls. It cannot solve a task."""

import json
from pathlib import Path

import pytest

from judge.llama_server import llama_server
from support import ROOT, add_task_folder, envfarm, read_rows, write_files

pytestmark = [pytest.mark.slow, pytest.mark.vm, pytest.mark.usefixtures("sandboxes")]

KEY = "key-for-the-local-server"
CONTEXT = 1536


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    template = ["--jinja", "--chat-template-file", Path(__file__).with_name("tools.jinja")]
    with llama_server(tmp_path_factory.mktemp("llama") / "log", KEY, CONTEXT, *template) as url:
        yield url


def run(url, folder, task, *assignments, key=KEY):
    """`task` is a folder, or else an instruction."""
    if isinstance(task, str):
        task = write_files(add_task_folder(folder / "add"), {"instruction.md": task})
    settings = ["sampling.temperature=0.01", "sampling.turn_tokens=64", *assignments]
    flags = ["--tasks", task, "--policy", "openai:smollm2", "--out", folder / "out"]
    flags += ["--backend", "process"]
    flags += [part for each in settings for part in ("--set", each)]
    return envfarm("run", *flags, OPENAI_BASE_URL=url, OPENAI_API_KEY=key)


def scored_turns(result, folder):
    assert result.returncode == 0, result.stderr
    [row] = read_rows(folder / "out/episodes.jsonl")
    assert row["reward"] is not None and row["retries"] == 0
    return json.loads((folder / f"out/transcripts/{row['id']}.json").read_text())["turns"]


def test_native_calls_run_and_the_totals_are_the_servers(url, tmp_path):
    result = run(url, tmp_path, "Run `cat calc.py`.", "limits.turns=2")
    turns = scored_turns(result, tmp_path)
    call = turns[0]["tool_calls"][0]
    assert (call["tool"], call["args"]) == ("shell", {"command": "cat calc.py"})
    assert "return a - b" in call["output"]
    usage = json.loads((tmp_path / "out/run.json").read_text())["policy_usage"]
    assert usage["completion_tokens"] == sum(turn["sampled_tokens"] for turn in turns)
    assert usage["prompt_tokens"] > usage["cached_tokens"] > 100 and not usage["estimated"]


def test_a_call_that_is_cut_off_is_scored_and_the_server_takes_the_history(url, tmp_path):
    result = run(url, tmp_path, "Run `cat calc.py`.", "limits.turns=2", "sampling.turn_tokens=21")
    first, _ = scored_turns(result, tmp_path)
    assert "cut off" in first["tool_calls"][0]["output"]


def test_a_call_that_the_server_cannot_parse_is_scored(url, tmp_path):
    result = run(url, tmp_path, 'Run `echo "a"`.', "limits.turns=2")
    first, _ = scored_turns(result, tmp_path)
    assert "Failed to parse input" in first["tool_calls"][0]["output"]
    assert "answered 500" in result.stderr


def test_a_real_overflow_leads_to_a_real_summary(url, tmp_path):
    result = run(url, tmp_path, "Run `seq 1000`.", "limits.turns=2", "limits.summary_tokens=48")
    loud, summary, after = scored_turns(result, tmp_path)
    assert f"context holds {CONTEXT} tokens" in result.stderr
    assert "characters cut" in loud["tool_calls"][0]["output"]
    assert summary["is_summary"] and summary["text"] and after["sampled_tokens"]


def test_without_summaries_it_is_a_scored_truncation(url, tmp_path):
    scored_turns(run(url, tmp_path, "Run `seq 1000`.", "limits.summaries=0"), tmp_path)
    assert read_rows(tmp_path / "out/episodes.jsonl")[0]["stop"] == "token_limit"


def test_a_bundled_task_is_played_to_its_end(url, tmp_path):
    result = run(url, tmp_path, ROOT / "tasks/semver-sort", "limits.turns=3")
    assert scored_turns(result, tmp_path)


def test_a_wrong_key_or_path_is_bad_input(url, tmp_path):
    result = run(url, tmp_path, "Go.", key="some-other-key")
    assert result.returncode == 2 and "401: check OPENAI_API_KEY" in result.stderr
    result = run(f"{url}/v1", tmp_path, "Go.")
    assert result.returncode == 2 and "the base URL is whole" in result.stderr
