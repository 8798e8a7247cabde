"""`[models.NAME]`: its keys, its specs, and opening and closing what they name."""

import subprocess
import sys

import pytest

from envfarm import Grader
from envfarm.config import ModelConfig, RunConfig
from envfarm.errors import InputError, ModelError
from envfarm.formats.config_file import load_config, parse_assignment
from envfarm.policy.models import Models
from envfarm_graders.rubric import Rubric
from judge.mock_server import judge_models
from support import ROOT, write_files

SECRET = "sk-0123456789"
LOCAL = "http://127.0.0.1:9/v1"
PLUGIN = """
from pathlib import Path
from envfarm import InputError

class Model:
    def __init__(self, argument, config):
        self.log = Path(argument)

    async def open(self):
        if self.log.name == "broken":
            raise InputError("cannot load it")

    async def close(self):
        self.log.write_text("closed")
"""


def config(*assignments, file=None):
    assignments = ["tasks=x", "policy=noop", *assignments]
    return load_config(RunConfig, file, [parse_assignment(each) for each in assignments])


@pytest.mark.parametrize(
    ("settings", "environment", "message"),
    [
        (["spec=opnai:x"], {}, "judge.spec: unknown kind of model 'opnai'; did you mean 'openai'"),
        (["spec=gpt-5"], {}, "judge.spec: unknown kind of model 'gpt-5'; choose from hf, openai"),
        (["spec=openai"], {}, "judge: spec: needs the server's name for a model"),
        (["spec=hf:./absent"], {}, "judge: spec: ./absent: no such model folder"),
        ([], {}, "judge: set OPENAI_API_KEY, or OPENAI_BASE_URL"),
        ([], {"OPENAI_BASE_URL": f"me:{SECRET}@host"}, "OPENAI_BASE_URL: should be a URL"),
        ([], {"OPENAI_BASE_URL": f"http://me:{SECRET}"}, "OPENAI_BASE_URL: should be a URL"),
        ([], {"OPENAI_BASE_URL": LOCAL, "OPENAI_API_KEY": f"{SECRET}\nx"}, "KEY: has a line break"),
        (["base_url=localhost:8000"], {}, "judge: base_url: should be a URL"),
        ([f"base_url=http://me:{SECRET}@host"], {}, "judge.base_url: is stored with the run"),
        ([f"base_url={LOCAL}?key={SECRET}"], {}, "judge.base_url: is stored with the run"),
        ([f"api_key_env={SECRET}"], {}, "judge.api_key_env: should be the name of a variable"),
        (["api_key_env=ABSENT_KEY"], {}, "judge: api_key_env: ABSENT_KEY is not set"),
        ([f"api_key={SECRET}"], {}, "judge.api_key: unknown key"),
        (["concurrency=0"], {}, "judge.concurrency: should be greater than or equal to 1"),
        (["extra_body.stream=true"], {}, "judge.extra_body: cannot set 'stream'"),
    ],
)
def test_a_bad_setting_is_named_and_no_secret_is_shown(monkeypatch, settings, environment, message):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(InputError) as raised:
        Models(config(*(f"models.judge.{each}" for each in ["spec=openai:x", *settings])).models)
    assert message in str(raised.value) and SECRET not in str(raised.value)


def test_an_absent_model_says_how_to_name_one():
    with pytest.raises(InputError, match=r"--set models\.critic\.spec=openai:MODEL"):
        Models({}).get("critic")


def test_a_folder_is_relative_to_the_config_but_a_servers_model_is_not_a_path(tmp_path):
    toml = '[models.a]\nspec = "hf:small"\n[models.b]\nspec = "openai:small"\n'
    write_files(tmp_path, {"run.toml": toml, "small/config.json": "{}"})
    models = config(file=tmp_path / "run.toml").models
    assert [model.spec for model in models.values()] == [f"hf:{tmp_path}/small", "openai:small"]


async def test_all_are_closed_if_one_does_not_open(tmp_path):
    write_files(tmp_path, {"kind.py": PLUGIN})
    specs = {name: f"{tmp_path}/kind.py:Model:{tmp_path / name}" for name in ("good", "broken")}
    with pytest.raises(InputError, match=r"^models\.broken: cannot load it$"):
        async with Models({name: ModelConfig(spec=spec) for name, spec in specs.items()}):
            pass
    assert [(tmp_path / name).read_text() for name in specs] == ["closed", "closed"]


async def test_a_closed_model_fails_cleanly(server):
    async with judge_models() as models:
        pass
    with pytest.raises(ModelError, match="not open"):
        await models.get("judge").complete([])


def test_nothing_heavy_is_imported_until_it_is_needed():
    code = """
import sys, envfarm.cli, envfarm.controller.run, envfarm_graders.rubric
from envfarm.config import ModelConfig
from envfarm.policy.models import Models
Models({"judge": ModelConfig(spec="hf:some/name")})
print(*{"aiohttp", "torch", "llguidance"} & sys.modules.keys())
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


def test_the_manual_has_every_key():
    keys = {*ModelConfig.model_fields, *Rubric.model_fields} - Grader.model_fields.keys()
    manual = (ROOT / "docs/judges.md").read_text()
    assert [key for key in keys if f"\n| `{key}` |" not in manual] == []
