"""Runs the manual. A block with a title is a file; other `sh` and `python` blocks are run."""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from pydantic import BaseModel

from envfarm.config import RunConfig
from envfarm.config.release import ReleaseConfig
from envfarm.config.serve import ServeConfig
from envfarm.config.size import SizeConfig
from support import ROOT, write_files

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r'^```(\w+)(?: title="([^"]+)")?\n(.*?)^```', re.MULTILINE | re.DOTALL)
RUNNERS = {"sh": ["bash", "-euo", "pipefail", "-c"], "python": [sys.executable, "-c"]}


def has_examples(page):
    return any(kind in RUNNERS and not title for kind, title, _ in BLOCK.findall(page.read_text()))


@pytest.mark.vm
@pytest.mark.usefixtures("farm")
@pytest.mark.parametrize("page", list(filter(has_examples, PAGES)), ids=lambda page: page.name)
def test_the_examples_work(page, tmp_path):
    (tmp_path / "tasks").symlink_to(ROOT / "tasks")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    for kind, title, body in BLOCK.findall(page.read_text()):
        if title:
            write_files(tmp_path, {title: body})
        elif kind in RUNNERS:
            result = subprocess.run([*RUNNERS[kind], body], cwd=tmp_path, env=environment)
            assert result.returncode == 0, body


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https://)([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / path if path else page).read_text(errors="replace")
        anchors = [
            re.sub(r"[^\w -]", "", title).lower().replace(" ", "-")
            for title in re.findall("^#+ (.*)", text, re.MULTILINE)
        ]
        assert not anchor or anchor in anchors


def test_the_example_of_a_mix_is_a_config():
    blocks = BLOCK.findall((ROOT / "docs/sdk.md").read_text())
    [text] = (body for _, title, body in blocks if title == "mix.toml")
    config = RunConfig.model_validate(tomllib.loads(text) | {"policy": "hf:model"})
    assert [part.weight for part in config.parts] == [3, 1]


def test_the_examples_of_a_release_are_configs():
    blocks = BLOCK.findall((ROOT / "docs/release.md").read_text())
    files = {title: tomllib.loads(body) for _, title, body in blocks if title}
    evaluation = ServeConfig.model_validate(files["serve.toml"]).release.evaluation
    assert RunConfig.model_validate(files[evaluation] | {"policy": "hf:model"}).group_size == 4


def config_defaults(model, prefix=""):
    for name, field in model.model_fields.items():
        kinds = getattr(field.annotation, "__args__", [field.annotation])
        if name in ("models", "mix", "pools"):
            yield prefix + name, ""
        elif tables := [k for k in kinds if isinstance(k, type) and issubclass(k, BaseModel)]:
            yield from config_defaults(tables[0], f"{prefix}{name}.")
        elif name not in ("device", "threads"):
            unset = field.is_required() or field.default is None or field.default_factory
            yield prefix + name, "" if unset else str(field.default).lower()


KEY_PAGES = (
    "running api-policy engines tools objective router-replay feedback weights large-models resume"
    " tracking agents cluster speculative scavenging release"
)


def documented_keys(page):
    tables = re.findall(r"^\| Key.* \| Default .*\n((?:\|.*\n)+)", page.read_text(), re.MULTILINE)
    rows = re.findall(r"^\| `([\w.]+)` \| ?(\S*) \|", "".join(tables), re.MULTILINE)
    return [(key, default.strip('`"')) for key, default in rows]


def test_each_config_key_is_in_one_table_with_its_default():
    pages = (ROOT / f"docs/{name}.md" for name in KEY_PAGES.split())
    # One table serves `[train]` and `[midtrain]`.
    shared = tuple(f"midtrain.{key}" for key in SizeConfig.model_fields)
    keys = [row for row in config_defaults(RunConfig) if not row[0].startswith(shared)]
    keys += config_defaults(ReleaseConfig, "release.")
    assert sorted(row for page in pages for row in documented_keys(page)) == sorted(keys)
