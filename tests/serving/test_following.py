import asyncio
import json
import shutil

import pytest
import torch

from engines.standin import StandIn
from envfarm.config import RunConfig
from envfarm.errors import InputError, PolicyError
from envfarm.policy.learning import Feed
from envfarm.runs.newest_weights import whereabouts
from envfarm.runs.weight_store import weight_store
from serving.rig import LEGACY, Versions, reaches, say, served, steady_load, versions_in
from serving.scripted import until
from trainer.tiny import save_model

pytestmark = [pytest.mark.heavy, LEGACY]

CANARY = {"engine": {"canary_tokens": 8}}
FOR_ENGINES = Feed("float32", for_engines=True)


@pytest.fixture(autouse=True)
def quick(monkeypatch, tmp_path):
    monkeypatch.setenv("ENVFARM_HOME", str(tmp_path / "home"))
    monkeypatch.setattr("envfarm.serving.lineup._LOCAL_POLL_SECONDS", 0.01)
    monkeypatch.setattr("envfarm_trainer.remote.model._CANARY_REQUESTS", ("Sort it.", "Why so?"))


@pytest.fixture
async def engine(tiny, request):
    engine = await StandIn(tiny, **getattr(request, "param", {})).start()
    engine.spec = f"{engine.dialect}:{engine.url}"
    engine.sampling = {"engine": CANARY["engine"] | {"model": tiny}}
    yield engine
    await engine.stop()


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


async def serves(client, versions, version, tolerance=1e-3):
    said = await say(client)
    return versions_in(said) == {version} and versions.gaps(said).max() < tolerance


async def test_twenty_swaps_under_load_drop_and_garble_nothing(tiny, tmp_path, caplog):
    versions = Versions(tiny, tmp_path / "store")
    await versions.publish(0)
    async with (
        served(f"hf:{tiny}", tmp_path / "store", {"batch_size": 4}) as client,
        steady_load(client, streams=6, tokens=24) as said,
    ):
        for version in range(1, 21):
            await versions.publish(version)
            await reaches(client, weight_version=version)
            await say(client, tokens=1)
    assert versions_in(*said) >= set(range(1, 21)) and not warnings(caplog)
    assert sum(len(versions_in(each)) > 1 for each in said) >= 20
    assert max(versions.gaps(each).max() for each in said if each[1]) < 1e-3
    later = next(each for each in said if each[1] and 0 not in versions_in(each))
    assert versions.gaps(later, shift=-1).mean() > 0.05


async def test_swaps_do_not_starve_a_long_context(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("envfarm_trainer.decoding.choice._PREFILL_TOKENS", 4)
    versions = Versions(tiny, tmp_path / "store")
    async with served(f"hf:{tiny}", tmp_path / "store") as client:
        create = client.completions.create
        asking = asyncio.create_task(create(model="", prompt=[50] * 300, max_tokens=1))
        await reaches(client, requests=1)
        for version in range(1, 4):
            await versions.publish(version)
            await reaches(client, weight_version=version)
        assert (await asking).weight_versions in ([0], [1])


async def test_a_store_may_be_late_damaged_gone_or_begun_again(tiny, tmp_path, caplog):
    store = tmp_path / "the store"
    versions = Versions(tiny, store)
    async with served(f"hf:{tiny}", store) as client:

        async def warns(count, words, version):
            await until(lambda: len(warnings(caplog)) >= count)
            assert await serves(client, versions, version)
            assert len(warnings(caplog)) == count and words in warnings(caplog)[-1]

        await warns(1, "no weights yet", 0)
        await versions.publish(1)
        await reaches(client, weight_version=1)
        (store / "000002.delta").write_bytes((store / "000001.full").read_bytes()[:-9])
        (store / "000002.delta.ready").touch()
        await warns(2, "000002.delta", 1)
        await versions.publish(2)
        await reaches(client, weight_version=2)
        shutil.rmtree(store)
        await warns(3, "version 2 goes on serving", 2)
        for version in (2, 1):  # A resume gives other weights the same number, or a lower one.
            loads = caplog.text.count("serving version")
            caplog.set_level("INFO", "envfarm")
            versions.restart()
            await versions.publish(version)
            await until(lambda: caplog.text.count("serving version") > loads)  # noqa: B023
            assert await serves(client, versions, version)


async def test_a_store_at_a_url_is_followed(tiny, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("envfarm.serving.lineup._REMOTE_POLL_SECONDS", 0.01)
    caplog.set_level("INFO", "envfarm")
    versions = Versions(tiny, store := f"memory://{tmp_path.name}")
    await versions.publish(0)
    async with served(f"hf:{tiny}", store) as client:
        await versions.publish(1)
        await reaches(client, weight_version=1)
        assert await serves(client, versions, 1)
    assert caplog.text.count("serving version") == 2
    with pytest.raises(InputError, match=r"--store: .*nothing"):
        async with served(f"hf:{tiny}", "nothing://here"):
            pass


async def test_a_run_is_followed_to_its_last_version(tiny, tmp_path):
    train = {"weights": {"store": str(tmp_path / "shared")}}
    config, run = RunConfig(tasks="t", policy="p", group_size=2, train=train), tmp_path / "run"
    run.mkdir()
    (run / "run.json").write_text(
        json.dumps({"format": 1, "id": "a", "config": config.model_dump()})
    )
    versions = Versions(tiny, store := weight_store(run, "a", config))
    await versions.publish(1)
    async with served(f"hf:{tiny}", run) as client:
        assert await serves(client, versions, 1)
        versions.move(2)
        versions.trainee.save(run / "checkpoints/step-000002")
        shutil.rmtree(store)
        await reaches(client, weight_version=2)
        assert await serves(client, versions, 2)
    with pytest.raises(InputError, match="neither a weight store nor a run"):
        whereabouts(tiny)


@pytest.mark.parametrize(
    ("feed", "dtype"),
    [(Feed("float32"), "bfloat16"), (Feed("bfloat16"), "float32"), (FOR_ENGINES, "float32")],
    ids=["wider", "narrower", "for-engines"],
)
async def test_the_sampler_takes_deltas_of_any_dtype_and_naming(tiny, tmp_path, feed, dtype):
    versions = Versions(tiny, tmp_path / "store", feed, size=0.1)
    await versions.publish(0)
    async with served(f"hf:{tiny}", tmp_path / "store", {"dtype": dtype}) as client:
        (tmp_path / "store/000000.full").write_bytes(b"")
        await versions.publish(1)
        await reaches(client, weight_version=1)
        said = await say(client)
    assert versions.gaps(said).median() < 0.05 < 0.15 < versions.gaps(said, shift=-1).median()


@pytest.mark.parametrize(
    ("engine", "feed"),
    [({"dialect": "vllm"}, FOR_ENGINES), ({"dialect": "sglang"}, Feed("float32"))],
    indirect=["engine"],
)
async def test_engines_follow_either_kind_of_store(tiny, tmp_path, engine, feed, caplog):
    versions = Versions(tiny, tmp_path / "store", feed)
    async with (
        served(engine.spec, tmp_path / "store", engine.sampling) as client,
        steady_load(client, streams=2, tokens=24) as said,
    ):
        for version in range(3):
            await versions.publish(version)
            await until(lambda: engine.loads > version)  # noqa: B023
            await reaches(client, weight_version=version)
            assert await serves(client, versions, version)
    assert len(warnings(caplog)) == 1 and any(len(versions_in(each)) > 1 for each in said)
    assert max(versions.gaps(each).max() for each in said if each[1]) < 1e-3
    assert not list((tmp_path / "home").rglob("*.safetensors"))


async def test_engines_are_not_given_another_model(tmp_path, engine, caplog):
    other = save_model(tmp_path / "other", "llama")
    await Versions(other, tmp_path / "store", FOR_ENGINES).publish(1)
    async with served(engine.spec, tmp_path / "store", engine.sampling) as client:
        options = {"model": "", "prompt": [50], "seed": 1, "max_tokens": 9}
        whole = await client.completions.create(**options)
        chunks = [chunk async for chunk in await client.completions.create(**options, stream=True)]
    assert "".join(chunk.choices[0].text for chunk in chunks) == whole.choices[0].text
    assert len(chunks) > 3 and whole.weight_versions == [0] and engine.loads == 0
    assert "another model" in warnings(caplog)[0]


@pytest.mark.parametrize("engine", [{"on_reload": "garble"}], indirect=True)
async def test_an_engine_that_a_reload_corrupts_ends_the_server(tiny, tmp_path, engine):
    torch.manual_seed(0)
    with pytest.raises(PolicyError, match="failed the canary after loading version 1"):
        async with served(engine.spec, tmp_path / "store", engine.sampling) as client:
            await Versions(tiny, tmp_path / "store", FOR_ENGINES).publish(1)
            await asyncio.wait([client.serving], timeout=60)


@pytest.mark.parametrize("engine", [{"dev_mode": False}], indirect=True)
async def test_an_engine_that_takes_no_weights_is_refused_at_the_start(tmp_path, engine):
    with pytest.raises(InputError, match="VLLM_SERVER_DEV_MODE"):
        async with served(engine.spec, tmp_path / "store", engine.sampling):
            pass
