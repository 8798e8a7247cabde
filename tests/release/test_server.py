"""The real server and real models, in this process."""

import gc
import os
import shutil

import pytest

from envfarm.config.serve import ServeConfig
from envfarm.errors import InputError
from envfarm.release import line, lineup
from envfarm.release.lineup import GatedLineup
from envfarm.runs.handover import hand_over, standing
from envfarm.runs.releases import DECISIONS, Decision, Stage, deciding
from envfarm_trainer.engine import Engine
from release.rig import ask, evaluation_files, fate, serves_everyone, users
from serving.rig import reaches, running
from support import until, write_files

pytestmark = pytest.mark.heavy

EASY = {"requests": 10, "raters": 10, "margin": 0.9, "error_margin": 0.9, "slowdown": 1e6}
EASY |= {"tail": 0.5, "share": 0.5, "mirror": 1}


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "releases"


def config_for(policy, folder, serve=None, **release):
    release = {"dir": str(folder)} | EASY | release
    return ServeConfig(policy=policy, sampling={"threads": 1}, serve=serve or {}, release=release)


def gated(model, folder, **release):
    config = config_for(f"hf:{model}", folder, **release)
    return running(config, GatedLineup(config))


def roll_back(folder, id_=None):
    with deciding(folder) as (found, decisions):
        decisions.append(line.withdrawal(found, id_))


def engines():
    return sum(type(each) is Engine for each in gc.get_objects())


def reasons(folder):
    return "\n".join(decision.reason for decision in standing(folder).decisions)


async def test_a_candidate_goes_through_restarts_to_all_traffic_and_back(models, folder):
    id_ = hand_over(folder, models.better, "better")
    async with gated(models.current, folder) as client:
        await reaches(client, model="base", candidate=id_)
        assert [model.id async for model in client.models.list()] == ["base", "candidate"]
        for stream in (False, True):
            _, model, text = await ask(client, "blue", model="candidate", stream=stream)
            assert model == id_ and "blue" in text
    with deciding(folder) as (_, decisions):
        decisions.append(Decision(candidate=id_, stage=Stage.SHARING, reason="", against="base"))
    async with gated(models.current, folder) as client, users(client, tokens=3):
        # The config may have changed, so no gate is taken as passed.
        assert (await fate(folder, id_)).stage is Stage.PROMOTED
        await serves_everyone(client, id_)
    assert "passed on the test route" in reasons(folder)
    async with gated(models.current, folder) as client, users(client, tokens=3):
        await serves_everyone(client, id_)
        roll_back(folder)
        await serves_everyone(client, "base")


async def test_a_model_ends_its_answers_before_its_memory_is_freed(models, folder):
    id_ = hand_over(folder, models.slow, "slow")
    async with gated(models.current, folder) as client:
        await reaches(client, candidate=id_)
        gc.collect()
        with_both = engines()
        messages = [{"role": "user", "content": "Write red"}]
        stream = await client.chat.completions.create(
            model="candidate", messages=messages, temperature=0, stream=True
        )
        roll_back(folder)
        assert [chunk async for chunk in stream][-1].choices[0].finish_reason == "stop"
        await reaches(client, candidate=None)
        gc.disable()
        try:
            await until(lambda: engines() < with_both, 30)
        finally:
            gc.enable()


async def test_checkpoints_that_cannot_serve_hurt_nobody_and_are_pruned(models, folder, tmp_path):
    cut = shutil.copytree(models.better, tmp_path / "cut")
    (cut / "model.safetensors").write_bytes(b"\1" * 100)
    async with gated(models.current, folder, keep=1) as client, users(client, tokens=2):
        for checkpoint, cause in [(cut, "cannot load model"), (models.nan, "not finite")]:
            ended = await fate(folder, hand_over(folder, checkpoint, "bad"))
            assert ended.stage is Stage.ROLLED_BACK and cause in ended.reason
        await until(lambda: os.listdir(folder / "candidates") == ["0002-bad"])


async def test_with_no_evidence_nothing_is_promoted(models, folder):
    async with gated(models.current, folder, gate_seconds=1, test_route=False) as client:
        ended = await fate(folder, hand_over(folder, models.better, "unseen"))
        assert ended.stage is Stage.UNDECIDED and "release.gate_seconds" in ended.reason
        await serves_everyone(client, "base")


async def test_a_record_that_is_lost_or_a_second_server_changes_nothing(models, folder, caplog):
    id_ = hand_over(folder, models.better, "better")
    with deciding(folder) as (_, decisions):
        decisions.append(Decision(candidate=id_, stage=Stage.PROMOTED, reason=""))
    async with gated(models.current, folder) as client:
        with pytest.raises(InputError, match="another server is using"):
            async with gated(models.current, folder):
                pass
        (folder / DECISIONS).write_text("")
        await until(lambda: f"has lost decisions; {id_} goes on serving" in caplog.text)
        await serves_everyone(client, id_)


@pytest.mark.vm
@pytest.mark.usefixtures("sandboxes")
async def test_a_broken_evaluation_is_tried_again_and_nan_is_the_models_fault(
    models, folder, tmp_path, monkeypatch
):
    monkeypatch.setattr(lineup, "_FIRST_RETRY_SECONDS", 0.1)
    files = evaluation_files(tasks=4)
    write_files(tmp_path, files | {"tasks.py": "raise OSError('the share is not mounted')"})
    async with gated(models.current, folder, evaluation=f"{tmp_path}/heldout.toml"):
        id_ = hand_over(folder, models.nan, "nan")
        await until(lambda: "no fault of its own" in reasons(folder))
        assert standing(folder).fates[id_] is Stage.EVALUATING and "mounted" in reasons(folder)
        write_files(tmp_path, files)
        ended = await fate(folder, id_)
    assert ended.stage is Stage.REJECTED and "not finite" in ended.reason


@pytest.mark.slow
@pytest.mark.vm
@pytest.mark.usefixtures("sandboxes")
async def test_it_quantizes_scavenges_and_evaluates_what_has_changed(models, folder, tmp_path):
    write_files(tmp_path, evaluation_files(tasks=4))
    gates = {"evaluation": f"{tmp_path}/heldout.toml", "quantize": "fp8", "scavenge": True}
    baseline = folder / "candidates/base/evaluation"
    async with gated(models.current, folder, margin=0, **gates) as client:
        first = await fate(folder, hand_over(folder, models.better, "few-tasks"))
        assert first.stage is Stage.UNDECIDED and "4 tasks were too few" in first.reason

        write_files(tmp_path, evaluation_files(tasks=16))
        await reaches(client, candidate=(id_ := hand_over(folder, models.better, "more-tasks")))
        assert len((baseline / "episodes.jsonl").read_text().splitlines()) == 16
        run = (standing(folder).home(id_) / "evaluation/run.json").read_text()
        assert f"{id_}/quantized" in run and f"{client.base_url}".rstrip("/") in run
        assert "blue" in (await ask(client, "blue", model="candidate"))[2]

        roll_back(folder)
        config = tmp_path / "heldout.toml"
        config.write_text(config.read_text().replace("turn_tokens = 24", "turn_tokens = 25"))
        await reaches(client, candidate=hand_over(folder, models.better, "other-config"))
        assert '"turn_tokens": 25' in (baseline / "run.json").read_text()


def test_what_cannot_be_gated_is_refused(folder, tmp_path):
    training = write_files(tmp_path, {"t.toml": 'tasks = "t"\ngroup_size = 2\n[train]'}) / "t.toml"
    for config, cause in [
        (config_for("vllm:http://127.0.0.1:1", folder), "release: needs an hf: policy"),
        (config_for("hf:m", folder, {"store": "s"}), "serve.store: its weights would skip"),
        (config_for("hf:m", folder, evaluation="absent"), "release.evaluation: absent: no such"),
        (config_for("hf:m", folder, evaluation=str(training)), r"has no \[train\] table"),
    ]:
        with pytest.raises(InputError, match=cause):
            GatedLineup(config)
    with pytest.raises(ValueError, match="only an `evaluation` can judge quality"):
        config_for("hf:m", folder, raters=0)
    assert not folder.exists()
