"""Where an export goes, and what a failure leaves."""

import json
import os
import shutil
import signal
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from envfarm.controller.progress import Stage
from envfarm.errors import EnvfarmError, InputError
from envfarm.exports.chat import chats
from envfarm.exports.encoding import json_line
from envfarm.exports.source import Source
from envfarm.runs.selection import Selection
from exports.samples import STORED, add_group, episode, export_to, make_run
from support import ENVFARM, envfarm, read_rows, wait_for

OLD = STORED / "run-1"


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(OLD, tmp_path / "run")


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@settings(max_examples=30, derandomize=True)
@given(st.text(st.characters() | st.sampled_from('\0\x85\u2028\ud800\\"')))
def test_any_text_is_one_line_of_utf_8(text):
    [line] = json_line({text: text}).decode().splitlines()
    seen = text.encode(errors="replace").decode()
    assert json.loads(line) == {seen: seen}


def test_a_folder_takes_the_place_of_an_older_export_and_of_nothing_else(tmp_path):
    out = tmp_path / "new/a folder"
    export_to(out, OLD, "atif")
    inode = out.stat().st_ino
    assert len(os.listdir(out)) == 2
    export_to(out, OLD, "atif", reward="1")
    assert (os.listdir(out), out.stat().st_ino) == (["train-00001-0000-000.json"], inode)
    shutil.copy(OLD / "transcripts/train-00001-0000-001.json", out)
    before = contents(tmp_path)
    with pytest.raises(InputError, match=r"holds train-00001-0000-001\.json, which no export"):
        export_to(out, OLD, "atif")
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["all.jsonl", "best.json"])
def test_a_folder_does_not_take_the_place_of_exports_that_were_named(tmp_path, name):
    export_to(tmp_path / name, OLD, "atif", reward="1")
    with pytest.raises(InputError, match=f"holds {name}"):
        export_to(tmp_path, OLD, "atif")
    assert os.listdir(tmp_path) == [name]


def test_no_runs_own_files_are_written_over(tmp_path, run):
    (tmp_path / "link.jsonl").symlink_to(run / "episodes.jsonl")
    before = contents(tmp_path)
    own = ("run.json", "timeline.jsonl", "transcripts/a.json", "prompts", "tensorboard", "wandb/a")
    for out in (*(f"run/{name}" for name in own), "link.jsonl", "run"):
        for exported in (run, OLD):
            with pytest.raises(InputError, match="choose another -o"):
                export_to(tmp_path / out, exported, "atif")
    assert contents(tmp_path) == before
    assert export_to(run / "episodes.csv", run, "csv").episodes == 2


@pytest.mark.parametrize(
    ("out", "kind", "message"),
    [
        ("", "csv", "is a folder"),
        ("new/", "chat", "is a folder"),
        ("file", "atif", "is a file"),
        ("file/out.csv", "csv", "is not a folder"),
        ("x" * 300, "csv", "too long"),
    ],
    ids=["folder", "slash", "file", "under a file", "long"],
)
def test_a_path_that_cannot_be_is_bad_input(tmp_path, out, kind, message):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(InputError, match=message):
        export_to(f"{tmp_path}/{out}", OLD, kind)
    assert contents(tmp_path) == {tmp_path / "file": b"mine"}


@pytest.mark.parametrize("out", ["out.jsonl", "folder"])
def test_a_damaged_transcript_is_named_and_costs_nothing_that_was_there(tmp_path, run, out):
    export_to(tmp_path / out, run, "atif")
    (run / "transcripts/train-00001-0000-000.json").write_text("{")
    before = contents(tmp_path)
    for name in (out, f"new-{out}"):
        with pytest.raises(InputError, match=r"000\.json: not valid JSON"):
            export_to(tmp_path / name, run, "atif")
    assert contents(tmp_path) == before


def test_a_link_and_a_files_mode_are_kept(tmp_path):
    (tmp_path / "real").touch(0o600)
    (tmp_path / "link").symlink_to("real")
    export_to(tmp_path / "link", OLD, "chat")
    assert len(read_rows(tmp_path / "real")) == 2
    assert (tmp_path / "real").stat().st_mode & 0o777 == 0o600


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        export_to(pipe, OLD, "atif")
        assert pipe.is_fifo() and len(reader.readlines()) == 2


def test_a_full_disk_is_a_failure_and_not_bad_input(tmp_path, monkeypatch):
    def fail(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(EnvfarmError, match=r"cannot write .*No space") as raised:
        export_to(tmp_path / "out.csv", OLD, "csv")
    assert raised.type is EnvfarmError and not contents(tmp_path)


def test_a_live_run_is_exported_as_far_as_it_had_come(tmp_path):
    writer = make_run(tmp_path, [episode()], [episode()])
    source = Source(tmp_path, Selection(), Stage("exporting", None))
    add_group(writer, 2, [episode()])
    with (tmp_path / "episodes.jsonl").open("a") as file:
        file.write('{"id": "eval-')
    assert len([*chats(source)]) == 2
    assert export_to(tmp_path / "out.csv", tmp_path, "csv").episodes == 3
    writer.finish("finished")


@pytest.mark.heavy
def test_the_command_reports_beside_its_output(tmp_path):
    filters = ("--reward", ">0", "--status", "finished", "--status", "error")
    result = envfarm("export", OLD, "--format", "chat", "-o", "-", *filters, cwd=tmp_path)
    assert json.loads(result.stdout)["reward"] == 1 and not contents(tmp_path)
    assert "Wrote 1 episode to stdout\n  filtered out: 1\n" in result.stderr
    assert "1 with no system prompt" in result.stderr
    result = envfarm("export", OLD, "--format", "chat", "-o", "a b", "--json", cwd=tmp_path)
    assert json.loads(result.stdout) == {
        "format": 1,
        "error": None,
        "path": str(tmp_path / "a b"),
        "episodes": 2,
        "filtered_out": 0,
        "left_out": {},
        "caveats": {"no_prompt": 2},
    }
    result = envfarm("export", OLD, "--format", "chat", "-o", "-", "--json")
    assert result.returncode == 2 and "needs stdout" in json.loads(result.stdout)["error"]
    for bad in (("--step", "x"), ("--task", "a", "--task", "b"), ("--reward", "")):
        result = envfarm("export", OLD, "--format", "csv", "-o", "-", *bad)
        assert result.returncode == 2 and result.stderr.startswith(f"error: {bad[0]}: ")


@pytest.mark.heavy
@pytest.mark.parametrize(("number", "out"), [(signal.SIGINT, "out.jsonl"), (signal.SIGTERM, "out")])
def test_a_signal_leaves_the_older_export(tmp_path, run, number, out):
    export_to(tmp_path / out, run, "atif")
    # Reading the second transcript then waits for ever.
    (stuck := run / "transcripts/train-00001-0000-000.json").unlink()
    os.mkfifo(stuck)
    before = contents(tmp_path)
    command = [*ENVFARM, "export", run, "--format", "atif", "-o", tmp_path / out]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process, stuck.open("w"):
        wait_for(lambda: contents(tmp_path) != before)
        process.send_signal(number)
        assert process.wait() == 128 + number and b"Traceback" not in process.stderr.read()
    assert contents(tmp_path) == before
