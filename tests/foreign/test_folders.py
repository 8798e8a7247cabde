"""Harbor and Terminal-Bench folders, as they are read."""

import pytest

from envfarm.errors import InputError
from envfarm.formats.foreign import is_foreign_folder
from envfarm.formats.foreign.dockerfile import Launch, read_launch
from envfarm.formats.task_folder import save_task
from envfarm.grading.loading import graders_of
from foreign_support import COMPOSE, HARBOR, TERMINAL_BENCH, folder_of, harbor_folder, load
from support import ADD_TOML, add_task_folder, envfarm, write_files

SETTINGS = """schema_version = "1.4"
[task]
name = "acme/greet"
keywords = ["shell"]
[metadata]
difficulty = "easy"
tags = ["files", "!"]
anything = { else = 1 }
[agent]
timeout_sec = 90
user = 1000
[verifier]
timeout_sec = 45
env = { MODE = "strict" }
[environment]
cpus = 1.5
memory = "1G"
storage_mb = 4096
gpus = 0
mcp_servers = []
workdir = "/srv"
env = { LANG = "C" }
"""


def test_a_harbor_tasks_keys_become_a_tasks(tmp_path):
    task = load(folder := harbor_folder(tmp_path, SETTINGS))
    assert (task.name, task.instruction) == ("greet", "Write hello to greeting.txt.")
    assert task.image == str(folder / "environment/Dockerfile")
    assert (task.cpus, task.memory_mib, task.disk_mib, task.time_limit) == (2, 1024, 4096, 90)
    assert (task.user, task.workdir, task.env) == ("1000", "/srv", {"LANG": "C"})
    assert task.tags == ["format:harbor", "difficulty:easy", "files", "shell"]
    [grader] = graders_of(task)
    assert (grader.timeout, grader.env, grader.user) == (45, {"MODE": "strict"}, None)


def test_a_folder_saved_on_windows_is_the_same_task(tmp_path):
    files = HARBOR | {"task.toml": SETTINGS}
    saved = {name: "\ufeff" + text.replace("\n", "\r\n") for name, text in files.items()}
    clean = load(folder_of(tmp_path / "a", files))
    other = load(folder_of(tmp_path / "é b", saved | {"tests/.DS_Store": "x"}))
    assert other.model_copy(update={"image": clean.image}) == clean


@pytest.mark.parametrize(
    ("settings", "rollout", "grading"),
    [
        ("", [], []),
        ("[environment]\nallow_internet = true", ["*"], ["*"]),
        ('[environment]\nallow_internet = true\nnetwork_mode = "no-network"', [], []),
        ('[verifier]\nnetwork_mode = "public"', [], ["*"]),
        ('[agent]\nnetwork_mode = "allowlist"\nallowed_hosts = ["*.a.test"]', ["*.a.test"], []),
        ('[environment]\nnetwork_mode = "public"\n[verifier.environment]', ["*"], []),
    ],
)
def test_a_stage_has_a_network_only_if_the_task_asks(tmp_path, settings, rollout, grading):
    task = load(harbor_folder(tmp_path, settings))
    assert (task.network.rollout, task.network.grading) == (rollout, grading)
    assert ("network:public" in task.tags) == ("*" in rollout + grading)


def test_overrides_beside_a_task_apply_and_those_inside_it_win(tmp_path):
    own = {"envfarm-overrides.toml": 'carry = "files"\n[grader]\ntimeout = 7'}
    folder = harbor_folder(tmp_path, "[environment]\nallow_internet = true", own)
    shared = 'carry = "disk"\ntags = ["mine"]\n[network]\nrollout = []'
    write_files(tmp_path, {"envfarm-overrides.toml": shared})
    task = load(folder)
    assert (task.carry, task.network.rollout, task.network.grading) == ("files", [], ["*"])
    assert {"mine", "format:harbor"} <= set(task.tags) and graders_of(task)[0].timeout == 7


def test_a_harbor_task_can_be_saved_as_a_native_folder(tmp_path):
    task = load(harbor_folder(tmp_path, SETTINGS))
    save_task(task, copy := tmp_path / "native/greet")
    assert not is_foreign_folder(copy)
    assert load(copy).model_copy(update={"image": task.image}) == task


def with_compose(text):
    return {"environment/docker-compose.yaml": f"services:\n  main:\n    {text}"}


@pytest.mark.parametrize(
    ("settings", "files", "message"),
    [
        ("[environment]\ngpus = 1", {}, "task.toml: environment.gpus: .* GPUs"),
        ("[verifier.environment]\ngpus = 1", {}, "verifier.environment.gpus: .* GPUs"),
        ('[environment.tpu]\ntype = "v4"', {}, "environment.tpu: .* TPUs"),
        ('[[environment.mcp_servers]]\nname = "x"', {}, "mcp_servers: .* MCP servers"),
        ('[environment]\nskills_dir = "/s"', {}, "skills_dir: .* skills"),
        ('[environment]\nos = "windows"', {}, "environment.os: .* 'windows'"),
        ('[[steps]]\nname = "one"', {"instruction.md": None}, "steps: .* multi-step"),
        ('[verifier.env]\nKEY = "${KEY:-}"', {}, "verifier.env.KEY: .* host's variables"),
        (
            'artifacts = [{ source = "/x", service = "db" }]',
            {},
            r"artifacts\[0\].service: .* sidecar",
        ),
        ("[agent]\ntimeout_secs = 3", {}, "agent.timeout_secs: unknown key; did you mean"),
        ('schema_version = "2.0"', {}, "schema_version: should be"),
        ('[environment]\nmemory = "1G"\nmemory_mb = 3', {}, "memory and memory_mb disagree"),
        ('[environment]\ndocker_image = "oci:/etc"', {}, "docker_image: should name an image"),
        ("", {"trajectory.json": "{}"}, "trajectory.json: .* earlier trajectory"),
        ("[agent]", {"environment/Dockerfile": None}, "environment/Dockerfile: is missing"),
        ("", with_compose("{}\n  db: {}"), r"yaml: services: .* several services \(main, db\)"),
        ("", with_compose("devices: [/dev/kvm]"), "services.main.devices: .* Compose key"),
        ("", with_compose("volumes: ['/:/host']"), "services.main.volumes: .* volumes"),
        ("", with_compose("environment: [HOME]"), "environment: .* host's variables"),
        ("", with_compose("command: echo $HOME"), "command: .* host's variables"),
        ("", with_compose("build: ../.."), "leads out of the task's folder"),
        ("", with_compose("[unclosed"), "docker-compose.yaml: not valid YAML"),
        ("", {"envfarm-overrides.toml": "cary = 1"}, "overrides.toml: cary: unknown key"),
    ],
)
def test_what_envfarm_lacks_is_refused_by_name(tmp_path, settings, files, message):
    with pytest.raises(InputError, match=message):
        load(harbor_folder(tmp_path, settings, files))


@pytest.mark.parametrize("name", ["instruction.md", "environment", "tests"])
def test_a_link_out_of_the_folder_is_refused(tmp_path, name):
    folder = harbor_folder(tmp_path)
    (folder / name).symlink_to((folder / name).rename(tmp_path / "outside"))
    with pytest.raises(InputError, match="out of the task's folder"):
        load(folder)


def test_ignored_files_are_left_out(tmp_path):
    files = dict.fromkeys(["tests/a.log", "tests/data/b.log", "tests/data/keep.log"], "x")
    files |= {"tests/.harborignore": "*.log", "tests/data/.harborignore": "!keep.log"}
    assert set(load(harbor_folder(tmp_path, files=files)).tests) == {"test.sh", "data/keep.log"}


def test_with_no_dockerfile_the_environment_folder_is_the_workspace(tmp_path):
    files = {"environment/Dockerfile": None, "environment/notes.txt": "hi"}
    task = load(harbor_folder(tmp_path, '[environment]\ndocker_image = "python"', files))
    assert (task.image, list(task.workspace)) == ("python:latest", ["notes.txt"])


@pytest.mark.parametrize(
    "settings",
    [
        ADD_TOML + "[environment]\nA = '1'",
        "image = 'python'\n[environment]\nA = '1'",
        ADD_TOML.replace("graders", "grader"),
        "version = 1\nimage = 'python'",
        "not toml",
        "",
    ],
)
def test_a_native_task_with_a_mistake_is_not_foreign(tmp_path, settings):
    assert not is_foreign_folder(add_task_folder(tmp_path, settings))


@pytest.mark.parametrize("settings", ["", "image = 'x'\n[verifier]", "[enviroment]"])
def test_a_harbor_task_with_a_mistake_is_not_native(tmp_path, settings):
    assert is_foreign_folder(harbor_folder(tmp_path, settings))


def test_a_dockerfiles_last_stage_says_what_starts(tmp_path):
    text = """FROM a AS base
ARG NAME=app
ENV OWNER $NAME
USER ${OWNER}
RUN echo "usage: cat <<END"
entrypoint ["/start.sh", \\
# a comment
    "-v"]
FROM b
CMD unused
FROM --platform=linux/amd64 base
RUN cat << 'END' >query.py
from sql import select
user www-data;
END
SHELL ["bash", "-c"]
CMD serve --all
"""
    launch = read_launch(write_files(tmp_path, {"Dockerfile": text}) / "Dockerfile")
    assert launch == Launch(
        ["/start.sh", "-v"], ["bash", "-c", "serve --all"], "app", ("bash", "-c")
    )


def test_a_terminal_bench_folder_becomes_a_task(tmp_path):
    task = load(folder := folder_of(tmp_path, TERMINAL_BENCH))
    assert (task.image, task.env) == (str(folder / "Dockerfile"), {"TEST_DIR": "/tests"})
    assert set(task.tests) == {"run-tests.sh", "test_outputs.py"} and not task.services
    assert task.tags == ["format:terminal-bench", "difficulty:easy", "files"]
    assert (task.time_limit, graders_of(task)[0].timeout) == (360, 60)


ALIASES = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"task.yaml": "instruction: x\nparser_name: mlebench"}, "parser_name: .* 'mlebench'"),
        ({"task.yaml": "instruction: x\nrun_tests_in_same_shell: true"}, "same_shell: envfarm"),
        ({"task.yaml": "instruction: ' '"}, "task.yaml: instruction: "),
        ({"task.yaml": ALIASES}, "task.yaml: over the limit"),
        ({"docker-compose.yaml": COMPOSE + "  db: {}"}, r"several services \(client, db\)"),
        ({"docker-compose.yaml": None, "docker-compose.yml": COMPOSE}, "yml: should be named"),
        ({"run-tests.sh": None}, "run-tests.sh: no such file"),
    ],
)
def test_a_terminal_bench_fault_is_named(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        load(folder_of(tmp_path, TERMINAL_BENCH | files))


def test_a_fault_that_an_override_brings_names_its_file(tmp_path):
    folder = folder_of(
        tmp_path, TERMINAL_BENCH | {"envfarm-overrides.toml": "[grader]\ntimout = 3"}
    )
    result = envfarm("task", "validate", folder)
    assert result.returncode == 2
    assert "envfarm-overrides.toml: graders[0].timout: unknown key" in result.stderr
