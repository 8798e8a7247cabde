"""The whole loop, in small: mid-training, rollouts in VMs, GRPO and a checkpoint."""

import json
import runpy

import pytest

from envfarm.policy.protocol import Call
from json_support import read_json_output
from support import ROOT, envfarm, read_rows, run_episode, write_files

pytestmark = [pytest.mark.vm, pytest.mark.usefixtures("farm")]

BUGFIX = ROOT / "tasks/bugfix.py"
FEW = f"""import runpy
demo = runpy.run_path({str(BUGFIX)!r})
heldout = lambda: list(demo["heldout"]())[:3]
"""


async def test_the_demos_transcripts_are_what_the_real_tools_say(farm):
    for problem in runpy.run_path(str(BUGFIX))["problems"]("transcripts")[:8]:
        messages = problem.transcript(problem.family.fix)
        functions = [call["function"] for m in messages for call in m.get("tool_calls", [])]
        calls = [Call(function["name"], function["arguments"]) for function in functions]
        episode = await run_episode(farm, problem.task(), *calls)
        outputs = [call.output for turn in episode.turns for call in turn.tool_calls]
        assert outputs == [m["content"] for m in messages if m["role"] == "tool"]
        assert episode.reward == 1


@pytest.mark.heavy
def test_a_midtrained_model_is_trained_and_its_checkpoint_runs(tmp_path):
    model, out = tmp_path / "my model", tmp_path / "run"
    result = envfarm("midtrain", "--steps", 300, "--out", model, "--json")
    assert read_json_output(result) == {"model": str(model)}
    assert str(model) in result.stderr.splitlines()
    heldout = f"{write_files(tmp_path, {'few.py': FEW})}/few.py:heldout"
    result = envfarm(
        "run",
        "--policy",
        f"hf:{model}",
        "--steps",
        3,
        "--out",
        out,
        "--set",
        f"heldout.tasks={heldout}",
    )
    assert result.returncode == 0, result.stderr
    assert "Held-out success: " in result.stdout and "Mean reward by training step" in result.stdout

    metrics = read_rows(out / "metrics.jsonl")
    assert [row["step"] for row in metrics] == [1, 2, 3]
    assert all(row["staleness_max"] <= min(row["step"] - 1, 1) for row in metrics)
    assert metrics[0]["mismatch_kl"] < 1e-6 and any(row["grad_norm"] > 0 for row in metrics)
    last = read_rows(out / "episodes.jsonl")[-1]
    [segment] = json.loads((out / "transcripts" / f"{last['id']}.json").read_text())["segments"]
    assert (last["phase"], set(segment["versions"])) == ("heldout", {-1, 3})
    assert segment["routes"]["top_k"] == 2

    checkpoint = out / "checkpoints/step-000003"
    weights = [(folder / "model.safetensors").read_bytes() for folder in (model, checkpoint)]
    assert weights[0] != weights[1]
    limits = ["--set", "limits.turns=3", "--set", "sampling.turn_tokens=24"]
    result = envfarm(
        "run", "--tasks", heldout, "--policy", f"hf:{checkpoint}", *limits, cwd=tmp_path
    )
    assert result.returncode == 0 and "3 episodes" in result.stdout
