"""The real mini-swe-agent, in VMs with no network, driven by a model that is made on the spot."""

import json
import tomllib

import pytest

from support import BUGGY, ROOT, envfarm, read_rows, write_files

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

EXAMPLE = ROOT / "examples/mini-swe-agent/run.toml"
COMMAND = tomllib.loads(EXAMPLE.read_text())["harness"]["agent"]["command"]
# The model's context is too small for the usual prompts.
TERSE = (
    " -c mini.yaml -c 'agent.instance_template={{task}}'"
    " -c 'model.observation_template={{output.output}}'"
)
DIRECT = " --model-class direct.Model"
SETTINGS = ["limits.turns=4", "limits.tokens=256", "limits.summaries=0", "sampling.turn_tokens=64"]
SETTINGS += ["sampling.threads=1", "errors.retries=0"]
TRAINING = ["train.groups_per_step=1", "train.max_staleness=0", "train.threads=1"]
# The model is shown no tools, so only the instruction tells it which it has.
FOR_MINI, FOR_OURS = "Fix the bug in calc.py.", "Mend add, please"


def transcript(instruction, *calls):
    messages = [{"role": "user", "content": instruction}]
    for tool, arguments, output in calls:
        call = {"type": "function", "function": {"name": tool, "arguments": arguments}}
        messages += [
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "content": output},
        ]
    return json.dumps({"messages": messages})


def with_mini(operator):
    return transcript(
        FOR_MINI,
        ("bash", {"command": "cat calc.py"}, BUGGY),
        ("bash", {"command": f"sed -i 's/-/{operator}/' calc.py"}, ""),
        ("bash", {"command": "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"}, ""),
    )


def with_our_tools(operator):
    return transcript(
        FOR_OURS,
        ("read_file", {"path": "calc.py"}, "1\tdef add(a, b):\n2\t    return a - b"),
        ("edit_file", {"path": "calc.py", "old": "-", "new": operator}, "Edited calc.py."),
        ("submit", {}, "Submitted."),
    )


def assignments(*settings):
    return [word for setting in settings for word in ("--set", setting)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """It picks the right edit half of the time."""
    rows = [form(operator) for form in (with_mini, with_our_tools) for operator in "+*"]
    folder = write_files(tmp_path_factory.mktemp("model"), {"rows.jsonl": "\n".join(rows * 8)})
    settings = ["steps=250", "batch_size=8", "sequence_tokens=256", "threads=1"]
    # With the usual vocabulary, a whole turn of so small a corpus would be one token.
    settings += ["new_model.vocab_size=340"]
    keys = assignments(*(f"midtrain.{setting}" for setting in settings))
    result = envfarm("midtrain", "--data", folder / "rows.jsonl", *keys, "--out", folder / "model")
    assert result.returncode == 0, result.stderr
    return f"hf:{folder}/model"


def run(out, *arguments):
    result = envfarm("run", *arguments, "--backend", "qemu", "--out", out, *assignments(*SETTINGS))
    assert result.returncode == 0, result.stderr
    rows = read_rows(out / "episodes.jsonl")
    return [json.loads((out / f"transcripts/{row['id']}.json").read_text()) for row in rows]


def test_it_finishes_a_rollout_with_the_quicker_client(model, tmp_path):
    command = assignments(f"harness.agent.command={json.dumps(COMMAND + TERSE + DIRECT)}")
    [episode] = run(tmp_path / "run", EXAMPLE, "--policy", model, "--group-size", 1, *command)
    assert (episode["status"], episode["agent"]["status"]) == ("finished", 0)
    assert episode["turns"][0]["tool_calls"][0]["output"] == BUGGY
    assert len(episode["contexts"]) == 1


def test_a_step_on_its_segments_has_the_mismatch_kl_of_our_own_harness(model, tmp_path):
    step = ["--policy", model, "--steps", 1, "--group-size", 6, *assignments(*TRAINING)]
    no_network = 'test "$(ls /sys/class/net)" = lo || exit\n'
    command = json.dumps(f"{no_network}{COMMAND}{TERSE}")
    episodes = run(tmp_path / "mini", EXAMPLE, *step, "--set", f"harness.agent.command={command}")
    ends = {(each["status"], each["agent"]["status"], each["reward"]) for each in episodes}
    assert ends >= {("finished", 0, 0), ("finished", 0, 1)}
    task = {"task.toml": EXAMPLE.with_name("task").joinpath("task.toml").read_text()}
    task |= {"instruction.md": FOR_OURS, "workspace/calc.py": BUGGY}
    run(tmp_path / "ours", "--tasks", write_files(tmp_path / "task", task), *step)
    [theirs], [ours] = (read_rows(tmp_path / name / "metrics.jsonl") for name in ("mini", "ours"))
    for name, row in (("mini-swe-agent", theirs), ("our harness", ours)):
        print(f"{name}: reward {row['reward_mean']:.2f}")
        print(f"{name}: mismatch KL {row['mismatch_kl']:.2g} over {row['tokens']:g} tokens")
        assert row["tokens"] and row["grad_norm"] and not row["errors"] and not row["skipped"]
        # No more than float32's rounding.
        assert row["mismatch_kl"] < 1e-10
