import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from envfarm import InputError
from envfarm.config import RunConfig
from envfarm.formats.config_file import load_config, overrides_from, parse_assignment
from support import write_files

BASE = 'tasks = "tasks"\npolicy = "script:calls.jsonl"\n'


def load(tmp_path, text, *assignments):
    write_files(tmp_path, {"my configs/run.toml": text, "my configs/calls.jsonl": ""})
    return load_config(RunConfig, tmp_path / "my configs/run.toml", overrides_from({}, assignments))


def test_paths_in_a_file_start_at_the_file_and_paths_in_flags_at_the_shell(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = load(tmp_path, "\ufeff" + BASE.replace("\n", "\r\n"), "out=here", "limits.turns=3")
    assert config.tasks == f"{tmp_path}/my configs/tasks"
    assert config.policy == f"script:{tmp_path}/my configs/calls.jsonl"
    assert (config.out, config.limits.turns) == (f"{tmp_path}/here", 3)


def test_a_hub_name_is_not_taken_for_a_path(tmp_path):
    assert load(tmp_path, BASE, "policy=hf:org/model").policy == "hf:org/model"


@given(
    st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.lists(st.integers())
)
def test_set_reads_toml_values(value):
    assert parse_assignment(f"a.b={json.dumps(value)}").value == value


@given(st.from_regex(r"[a-z]+:[A-Za-z0-9/=._-]+", fullmatch=True))
def test_set_keeps_a_bare_string_whole(value):
    assert parse_assignment(f"a={value}").value == value


@pytest.mark.parametrize(
    ("text", "assignments", "message"),
    [
        ("[train]\nstep = 1", [], "run.toml: train.step: unknown key; did you mean 'steps'?"),
        ("Seed = 1", [], "run.toml: Seed: unknown key; did you mean 'seed'?"),
        ("[limits]\nturns = true", [], "limits.turns: should be a valid integer (got True)"),
        ('[sampling]\ndevice = "gpu"', [], "sampling.device: should be auto, cpu, cuda"),
        ("limits = 3", [], "limits: should be a table"),
        ("[limits]\nseconds = nan", [], "limits.seconds: should be a finite number"),
        ("[train]", [], "group_size: training compares rollouts"),
        ("x = " + "[" * 5000, [], "nested too deeply"),
        ("", ["group_size=129"], "--set: group_size: should be less than or equal to 128"),
        ("", ["limts.turns=1"], "--set: limts: unknown key; did you mean 'limits'?"),
        ("", ["tasks.x=1"], "'tasks' is not a table"),
        ("", ["seed"], "should be KEY=VALUE"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_fault_is_named_by_place_key_and_cause(tmp_path, text, assignments, message):
    with pytest.raises(InputError) as refusal:
        load(tmp_path, BASE + text, *assignments)
    assert message in str(refusal.value)
