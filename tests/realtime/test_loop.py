"""The commands and the manual's examples, and a short run of the Tab benchmark."""

import asyncio
import sys
import tomllib

import pytest

from envfarm.config.realtime import RealtimeConfig
from envfarm.realtime.learner import LearnConfig
from realtime.rig import served
from support import ROOT, envfarm
from test_docs import BLOCK, config_defaults, documented_keys

PAGE = ROOT / "docs/realtime.md"
EXAMPLES = {title: body for _, title, body in BLOCK.findall(PAGE.read_text())}


def test_the_manual_has_each_key_and_a_config_that_fits():
    assert sorted(documented_keys(PAGE)) == sorted(config_defaults(RealtimeConfig, "realtime."))
    assert LearnConfig.model_validate(tomllib.loads(EXAMPLES["live.toml"])).realtime.dir


@pytest.mark.heavy
async def test_the_manuals_client_rates_an_answer(tmp_path, monkeypatch):
    monkeypatch.delenv("ENVFARM_API_KEY", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    async with served(tmp_path) as client:
        code = EXAMPLES["rate.py"].replace("http://127.0.0.1:8000/", client.base)
        assert not await (await asyncio.create_subprocess_exec(sys.executable, "-c", code)).wait()
        assert client.ratings == [("m", 1)]


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('[release]\ndir = "release"', "", "live.toml: release: required"),
        ('"answers"', '"answers"\nrewards.reject = 0', "realtime.rewards.reject: should be less"),
        ('"answers"', '"."', "not a folder of recorded answers"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_made(tmp_path, old, new, message):
    (tmp_path / "live.toml").write_text(EXAMPLES["live.toml"].replace(old, new))
    result = envfarm("learn", "live.toml", cwd=tmp_path)
    assert result.returncode == 2 and message in result.stderr and result.stderr.count("\n") == 1
    assert len([*tmp_path.iterdir()]) == 1


@pytest.mark.heavy
@pytest.mark.slow
async def test_simulated_users_teach_a_model_when_to_be_silent(tmp_path, monkeypatch):
    monkeypatch.delenv("ENVFARM_API_KEY", raising=False)
    from benchmarks.tab.loop import improve, midtrain

    midtrain(tmp_path / "model")
    quick = "realtime.rewards.reject=-0.6", "release.test_route=false", "release.margin=0.2"
    quick += ("realtime.feedback_seconds=4",)
    outcome = await improve(tmp_path / "model", tmp_path, (0, False), 2, 320, *quick)
    before, after = outcome.before, outcome.after
    assert outcome.fates == {"promoted": 2}
    assert after["accepted"] > before["accepted"] + 0.05
    assert after["silent, ambiguous"] > before["silent, ambiguous"] + 0.15
    assert after["silent, ambiguous"] > after["silent, clear"] + 0.25
