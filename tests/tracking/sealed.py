"""The real `wandb`, offline and against a stand-in server. test_real.py runs this."""

import asyncio
import json
import socket
import struct
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from envfarm.tracking import trackers
from resume import toy
from support import wait_for
from tracking.runs import recorded_rewards, run, run_until_step_4
from tracking.wandb_server import KEY, serving

assert [name for _, name in socket.if_nameindex()] == ["lo"]

BLOCK, HEADER = 32768, 7
WHOLE, LAST = 1, 4


@pytest.fixture(autouse=True)
def server(here, monkeypatch):
    with serving() as server:
        monkeypatch.setenv("WANDB_BASE_URL", server.url)
        monkeypatch.setenv("WANDB_API_KEY", KEY)
        monkeypatch.setenv("WANDB_SAVE_CODE", "true")
        monkeypatch.setenv("WANDB_ERROR_REPORTING", "true")
        # So a call to any other host is seen too.
        monkeypatch.setenv("HTTPS_PROXY", server.url)
        monkeypatch.setenv("https_proxy", server.url)
        yield server
    wait_for(lambda: not any("wandb" in p.name() for p in psutil.process_iter()), 30)


def records(file):
    """A run file is a LevelDB log of protocol buffers."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pending = file.read_bytes(), HEADER, b""
    while at < len(data):
        if (left := -at % BLOCK) < HEADER:
            at += left
        _, size, kind = struct.unpack_from("<IHB", data, at)
        at += HEADER + size
        pending += data[at - size : at]
        if kind in (WHOLE, LAST):
            yield Record.FromString(pending)
            pending = b""


def offline_history():
    [file] = Path("out/wandb").glob("offline-run-*/*.wandb")
    rows = [record.history.item for record in records(file) if record.HasField("history")]
    return [{i.key or i.nested_key[0]: json.loads(i.value_json) for i in row} for row in rows]


def rewards(history):
    keys = {phase: f"{phase}/reward_mean" for phase in ("train", "heldout")}
    return {
        p: [(row["step"], row[key]) for row in history if key in row] for p, key in keys.items()
    }


def warnings(capsys):
    return [line for line in capsys.readouterr().err.splitlines() if "tracking.wandb:" in line]


def test_offline_one_folder_has_each_step_once_and_nothing_else(server, monkeypatch, capsys):
    monkeypatch.setenv("WANDB_MODE", "offline")
    run_until_step_4("wandb")
    assert [step for step, _ in rewards(offline_history())["train"]] == [1, 2, 3]
    assert run("wandb") == 0
    assert rewards(offline_history()) == recorded_rewards()
    [file] = Path("out/wandb").glob("offline-run-*/*.wandb")
    kinds = {record.WhichOneof("record_type") for record in records(file)}
    assert kinds <= {"header", "run", "metric", "history", "summary", "telemetry", "exit"}
    assert KEY.encode() not in file.read_bytes()
    assert not server.requests and not warnings(capsys)


def test_syncing_again_after_a_resume_doubles_nothing(server, monkeypatch):
    for steps in (5, 7):
        with monkeypatch.context() as patch:
            patch.setenv("WANDB_MODE", "offline")
            assert run("wandb", "--steps", steps) == 0
        monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
        [folder] = Path("out/wandb").glob("offline-run-*")
        subprocess.run([sys.executable, "-m", "wandb", "sync", folder], check=True)
        assert rewards(server.history) == recorded_rewards()


def test_a_resume_goes_on_where_the_server_is(server, tmp_path, capsys):
    run_until_step_4("wandb")
    del server.lines[-1]
    assert run("wandb", "--steps", 7) == 0
    assert rewards(server.history) == recorded_rewards()
    facts = json.loads(Path("out/run.json").read_text())
    [(id_, sent)] = server.runs.items()
    assert (id_, sent["project"], sent["displayName"]) == (facts["id"], "envfarm", "out")
    assert json.loads(sent["config"])["train"]["value"]["steps"] == 7
    assert sent.get("host", "envfarm") == "envfarm"
    ends = {path.rpartition("/")[2] for path, _ in server.requests}
    assert ends == {"graphql", "file_stream", "config.yaml", "wandb-summary.json"}
    assert not any(KEY.encode() in p.read_bytes() for p in tmp_path.rglob("*") if p.is_file())
    assert not warnings(capsys)


def test_a_finished_evaluation_is_sent_once(server):
    assert toy.run("eval.toml") == 0
    for _ in range(2):
        assert run("wandb", "--set", "tracking.project=mine", config="eval.toml") == 0
        assert [row["eval/episodes"] for row in server.history] == [15]
    assert [sent["project"] for sent in server.runs.values()] == ["mine"]


@pytest.mark.parametrize(
    ("key", "message"), [("", "no key for"), ("short", "40+ characters"), ("x" * 40, "refused")]
)
def test_a_key_that_does_not_work_is_bad_input(monkeypatch, capsys, key, message):
    monkeypatch.setenv("WANDB_API_KEY", key)
    assert run("wandb") == 2
    assert message in warnings(capsys)[0] and not Path("out").exists()


def test_disabled_mode_sends_nothing(server, monkeypatch, capsys):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    assert run("wandb") == 0
    assert not server.requests and not warnings(capsys)


def test_a_server_that_is_down_costs_one_warning(monkeypatch, capsys):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("WANDB_BASE_URL", url := f"http://127.0.0.1:{closed.getsockname()[1]}")
        assert run("wandb") == 0
    [warning] = warnings(capsys)
    assert f"no answer from {url}" in warning


def test_what_an_outage_lost_is_sent_by_a_resume(server, monkeypatch, capsys):
    monkeypatch.setattr(trackers, "_CLOSING_SECONDS", 4)
    server.upload_status = 503
    assert run("wandb") == 0
    assert len(warnings(capsys)) == 1 and not server.lines
    server.upload_status = 200
    assert run("wandb") == 0
    assert rewards(server.history) == recorded_rewards()


def test_an_upload_that_is_refused_for_good_costs_one_warning(server, monkeypatch, capsys):
    async def slowly(self, groups, step=toy.Trainer.step):
        await asyncio.sleep(7)
        return await step(self, groups)

    monkeypatch.setattr(toy.Trainer, "step", slowly)
    server.upload_status = 403
    assert run("wandb") == 0
    [warning] = warnings(capsys)
    assert "refused an upload" in warning
