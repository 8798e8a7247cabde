"""What Inspect may pass as a sandbox's config. None of this needs Inspect."""

import re

import pytest

from envfarm import InputError
from envfarm.adapters.inspect import EnvfarmConfig
from envfarm.adapters.inspect.sources import machine_of, varies_by_sample
from support import ROOT, write_files

COMPOSE = """\ufeffx-other: 1\r
services:\r
  default:\r
    build: .\r
    x-local: true\r
    command: tail -f /dev/null\r
    init: true\r
    stop_grace_period: 1s\r
    network_mode: none\r
    cpus: 1.5\r
    mem_limit: 0.5gb\r
"""


@pytest.fixture
def read(tmp_path):
    def read(name, text, **metadata):
        folder = write_files(tmp_path / "a b", {"Dockerfile": "FROM x:1\nCMD serve\n", name: text})
        return machine_of(str(folder / name), metadata).config

    return read


def test_an_image_or_nothing():
    assert machine_of(None, {}) == (EnvfarmConfig(), "default")
    assert machine_of("ubuntu:24.04", {}).config == EnvfarmConfig(image="ubuntu:24.04")


def test_equal_configs_are_one_to_inspect():
    assert len({EnvfarmConfig(env=dict.fromkeys(names, "")) for names in ("ab", "ba", "a")}) == 2


def test_a_toml_file_becomes_the_task_of_the_snapshot(read, tmp_path):
    text = 'image = "Dockerfile"\nworkdir = "/"\nnetwork = ["a.test"]\nsetup_network = "b.test"'
    task = read("envfarm.toml", text).as_task()
    assert (task.image, task.workdir) == (str(tmp_path / "a b/Dockerfile"), "/")
    assert (task.network.rollout, task.network.setup) == (["a.test"], ["b.test"])


def test_a_dockerfile_has_no_network_and_starts_only_its_entrypoint(read):
    config = read("Dockerfile", "FROM x:1\nCMD serve\n")
    assert not config.network and not config.services
    [service] = read("Dockerfile", 'FROM x:1\nENTRYPOINT ["start"]\n').services
    assert service.command.startswith("exec start ")


def test_a_compose_file_as_inspects_tasks_write_it(read, tmp_path):
    image = str(tmp_path / "a b/Dockerfile")
    expected = EnvfarmConfig(image=image, cpus=2, memory_mib=512)
    assert read("compose.yaml", COMPOSE) == expected
    assert read("compose.yaml", COMPOSE.replace("build: .", f"build: {tmp_path}/a b")) == expected


def test_compose_has_open_egress_with_a_warning_unless_it_is_limited(read, caplog):
    text = "services: {default: {image: python, environment: {A: a}}}\n"
    limited = read("compose.yaml", text + "x-envfarm: {network: [a.test], env: {B: b}}")
    assert (limited.network, limited.env, caplog.text) == (["a.test"], {"A": "a", "B": "b"}, "")
    config = read("compose.yaml", text)
    assert (config.image, config.network, config.services) == ("python:latest", ["*"], [])
    assert "open egress" in caplog.text


def test_compose_takes_a_samples_metadata(read, tmp_path):
    text = "services: {default: {image: 'app:${SAMPLE_METADATA_THE_TAG}', network_mode: none}}"
    assert read("compose.yaml", text, **{"the tag": 3}).image == "app:3"
    assert varies_by_sample(str(tmp_path / "a b/compose.yaml"))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("envfarm.toml", "cpu = 2", "cpu: unknown key; did you mean 'cpus'"),
        ("compose.yaml", "", "services: should be a table"),
        ("compose.yaml", "services: {a: }", "services.a: should be"),
        ("compose.yaml", "services: {a: {}, b: {}}", r"several services \(a, b\)"),
        ("compose.yaml", "services: {a: {volumes: ['.:/x']}}", "a.volumes: envfarm does not"),
        ("compose.yaml", "services: {a: {image: $HOME}}", "the host's variables"),
        ("compose.yaml", "services: {a: {healthcheck: {test: [x]}}}", "test: should start with"),
        ("compose.yaml", "services: {a: {}}\nx-envfarm: {cpus: 0}", "x-envfarm: cpus: should be"),
    ],
)
def test_a_fault_names_its_file_and_its_key(read, name, text, message):
    with pytest.raises(InputError, match=f"{name}: .*{message}"):
        read(name, text)


def test_the_manual_lists_each_key():
    table = (
        (ROOT / "docs/inspect.md").read_text().partition("| Key | Default |")[2].split("\n\n")[0]
    )
    assert re.findall(r"^\| `(\w+)`", table, re.MULTILINE) == list(EnvfarmConfig.model_fields)
