"""The real `harbor run`, on QEMU."""

import asyncio
import signal

import psutil
import pytest

from adapters import harbor_model
from adapters.harbor_rig import (
    CHECK,
    ENV,
    MACHINE,
    PREFIX,
    SMALL,
    add_task,
    install,
    job,
    run,
    start,
    trials,
)
from envfarm import Farm
from envfarm.farm.images import get_image
from leaks import is_alive, scratch_folders, vmms
from support import ROOT, envfarm, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800), pytest.mark.usefixtures("harbor")]

SCENES = ["--agent", "harbor_scenes:Scenes"]
SEPARATE = f'artifacts = ["/app/done"]\n{MACHINE}[verifier]\nenvironment_mode = "separate"\n'
PHASES = f"""{MACHINE}network_mode = "no-network"
[agent]
network_mode = "allowlist"
allowed_hosts = ["host.internal", "localhost"]
"""
# The server of the agent's phase is still listening.
OFFLINE_CHECK = CHECK.replace("[ -e /app/done ]", "[ -e done ] && ! head -n1 <$(cat address) >&2")
SLOW_CHECK = {"tests/test.sh": "#!/bin/bash\nsleep 600\n"}
STEPS = f'{MACHINE}[[steps]]\nname = "first"\n[[steps]]\nname = "second"\n'
DOCKERFILE = """FROM envfarm/python
RUN apt-get update && apt-get install -y --no-install-recommends tmux \\
 && useradd -m dev && install -d -o dev /app
COPY --chmod=755 test.sh /tests/
ENV FROM_IMAGE=yes
WORKDIR /app
USER dev
ENTRYPOINT ["sh", "-c", "echo $(id -un) $FROM_IMAGE $FROM_TASK >started; exec \\"$@\\"", "-"]
"""
BUILT = f"""artifacts = ["/app/done"]
[verifier]
environment_mode = "separate"
[environment]
docker_image = "example.invalid/prebuilt:1"
env = {{ FROM_TASK = "too" }}
healthcheck = {{ command = "grep -x 'dev yes too' started" }}
{SMALL}"""


@pytest.fixture(scope="module")
async def harbor():
    """What needs the network is fetched first."""
    await asyncio.to_thread(install)
    async with Farm("qemu") as farm:
        await farm.snapshot("python")


def test_the_example(tmp_path):
    options = ["-c", "job.yaml", "-o", tmp_path / "jobs", "--ek", "backend=qemu"]
    run(tmp_path, "harbor", "run", *options, cwd=ROOT / "examples/harbor")
    done = {(trial.task, trial.agent): trial for trial in trials(tmp_path)}
    assert {key: trial.outcome for key, trial in done.items()} == {
        (task, agent): (reward, None)
        for task in ("top-word", "nightly-report")
        for agent, reward in (("oracle", 1), ("nop", 0))
    }
    assert done["top-word", "oracle"].read("agent/oracle.txt") == "clone\n"
    assert "is: clone" in done["top-word", "oracle"].read("verifier/test-stdout.txt")
    report = done["nightly-report", "oracle"].folder / "artifacts/app/report"
    assert [path.name for path in report.iterdir()] == ["failed.txt"]
    spans = [(trial.result["started_at"], trial.result["finished_at"]) for trial in done.values()]
    assert max(start for start, _ in spans) < min(end for _, end in spans)


def test_the_contract_and_the_blame(tmp_path):
    lent = 'env = { LENT = "${FROM_HOST}" }\n[agent]\nuser = "nobody"\n'
    add_task(tmp_path, "commands", MACHINE + lent)
    add_task(tmp_path, "network", PHASES, {"tests/test.sh": OFFLINE_CHECK})
    add_task(tmp_path, "overtime", f"{MACHINE}[agent]\ntimeout_sec = 10\n")
    for name in ("files", "shutdown", "lost"):
        add_task(tmp_path, name)
    for name in ("lost-unnoticed", "lost-after-a-failure"):
        add_task(tmp_path, name, SEPARATE)
    run(tmp_path, "harbor", *job(tmp_path, *SCENES, "--ek", "download_mib=8"))
    done = {trial.task: trial for trial in trials(tmp_path)}
    assert {name: trial.outcome for name, trial in done.items()} == {
        "commands": (1, None),
        "files": (1, None),
        "network": (1, None),
        "overtime": (1, "AgentTimeoutError"),
        "shutdown": (0, "NonZeroAgentExitCodeError"),
        "lost": (None, "RuntimeRequestError"),
        "lost-unnoticed": (None, "RuntimeRequestError"),
        "lost-after-a-failure": (None, "AgentTimeoutError"),
    }, [trial.error.get("exception_traceback") for trial in done.values()]
    assert done["overtime"].read("agent/log") == "started\n"
    assert "SIGKILL" in done["lost"].error["exception_message"]
    verdict = {"should_retry": True, "should_grade": False, "has_valid_reward": False}
    assert done["lost"].error["policy"] == verdict
    artifacts = done["files"].folder / "artifacts/logs/artifacts"
    assert [path.name for path in artifacts.iterdir()] == ["kept"]
    assert "'huge' is past download_mib" in done["files"].read("trial.log")


def test_steps_run_and_each_refusal_costs_only_its_own_trial(tmp_path):
    steps = {"steps/second/workdir/setup.sh": "mv done earlier"}
    for name, script in (("first", "touch done"), ("second", "cp earlier done")):
        steps[f"steps/{name}/instruction.md"] = name
        steps[f"steps/{name}/solution/solve.sh"] = f"#!/bin/bash\n{script}\n"
    add_task(tmp_path, "steps", STEPS, steps)
    add_task(tmp_path, "slow-verifier", f"{MACHINE}[verifier]\ntimeout_sec = 1\n", SLOW_CHECK)
    compose = {"environment/docker-compose.yaml": "services: {main: {}, db: {image: postgres}}"}
    add_task(tmp_path, "several services", files=compose)
    add_task(tmp_path, "GPUs", f"{MACHINE}gpus = 1\n")
    windows = {"tests/test.bat": "", "solution/solve.bat": ""}
    add_task(tmp_path, "windows", f'{MACHINE}os = "windows"\n', windows)
    output = run(tmp_path, "harbor", *job(tmp_path, "--agent", "oracle"))
    done = {trial.task: trial for trial in trials(tmp_path)}
    assert done["steps"].outcome == (1, None) and len(done["steps"].result["step_results"]) == 2
    assert done["slow-verifier"].outcome == (None, "VerifierTimeoutError")
    for name in ("several services", "GPUs", "windows"):
        assert done[name].outcome == (None, "SandboxBuildFailedError")
        assert name in done[name].error["exception_message"].partition("does not support")[2]
    assert output.count("envfarm cannot start") == 3 and "Traceback" not in output


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--mounts", '[{"type": "bind", "source": "/tmp", "target": "/in"}]'], "does not mount"),
        (["--cpus", "limit", "--override-cpus", "0.5"], "limit of 0.5 cannot be held"),
    ],
)
def test_what_a_vm_cannot_honour_is_refused(tmp_path, options, cause):
    add_task(tmp_path, "task")
    run(tmp_path, "harbor", *job(tmp_path, *options))
    [trial] = trials(tmp_path)
    assert cause in trial.error["exception_message"] and trial.outcome[0] is None


@pytest.mark.parametrize("option", ["backend=docker", "download=1"])
def test_a_bad_option_stops_the_job(tmp_path, option):
    add_task(tmp_path, "task")
    arguments = ["run", "-p", "tasks", "--env", ENV, "--ek", option]
    with start(tmp_path, "harbor", *arguments) as process:
        output = process.communicate()[0]
    assert process.returncode and "nknown" in output and "Traceback" not in output


async def test_terminus_works_in_a_dockerfiles_image(tmp_path):
    # The verifier's image is the same, which saves a build.
    image = {"Dockerfile": DOCKERFILE, "test.sh": CHECK}
    files = {f"{top}/{name}": image[name] for top in ("environment", "tests") for name in image}
    task = add_task(tmp_path, "built", BUILT, files)
    await get_image(str(task / "environment/Dockerfile"))
    agent = ["--agent", "terminus-2", "-m", "openai/scripted", "--force-build"]
    url = f"http://127.0.0.1:{harbor_model.PORT}/v1"
    for option in (f"api_base={url}", "record_terminal_session=false", "max_turns=20"):
        agent += ["--ak", option]
    run(tmp_path, "python", harbor_model.__file__, PREFIX / "bin/harbor", *job(tmp_path, *agent))
    [trial] = trials(tmp_path)
    assert trial.outcome == (1, None), trial.error
    assert "sum=42" in trial.read("agent/trajectory.json")
    assert "sum=42" in trial.read("agent/terminus_2.pane")


def test_ctrl_c_leaves_nothing(tmp_path):
    add_task(tmp_path, "forever")
    with start(tmp_path, "harbor", *job(tmp_path, *SCENES, "-k", "3")) as process:
        try:
            wait_for(lambda: len(list(tmp_path.glob("jobs/*/*/agent/started"))) == 3)
            [harbor] = psutil.Process(process.pid).children()
            assert len(running := vmms(harbor.pid)) == 3 and scratch_folders(harbor.pid)
            harbor.send_signal(signal.SIGINT)
            output = process.communicate(timeout=120)[0]
        finally:
            process.kill()
    assert not any(map(is_alive, running)) and not scratch_folders(harbor.pid)
    assert {trial.outcome for trial in trials(tmp_path)} == {(None, "CancelledError")}
    assert "envfarm" not in output, output


def test_attach_opens_a_shell(tmp_path):
    task = add_task(tmp_path, "task", f'{MACHINE}env = {{ WHO = "me" }}\n')
    arguments = ["task", "start-env", "-p", task, "--env", ENV, "--ek", "backend=qemu"]
    with start(tmp_path, "harbor", *arguments) as process:
        output = process.communicate("echo $WHO in $PWD with $(ls /tests)\n", timeout=300)[0]
    assert "me in /app with test.sh" in output and process.returncode == 0


def test_harbor_reads_an_exported_trajectory(tmp_path):
    task, out = ROOT / "tasks/semver-sort", tmp_path / "run"
    arguments = ["--tasks", task, "--policy", "oracle", "--backend", "process", "--out", out]
    assert envfarm("run", *arguments).returncode == 0
    assert envfarm("export", out, "--format", "atif", "-o", tmp_path / "atif").returncode == 0
    [path] = (tmp_path / "atif").glob("*.json")
    script = "import sys; from harbor.models.trajectories import Trajectory as T;"
    script += (
        "print(*(step.source for step in T.model_validate_json(open(sys.argv[1]).read()).steps))"
    )
    assert {"user", "agent"} <= set(run(tmp_path, "python", "-c", script, path).split())


def test_the_farms_quick_tests_pass_on_harbors_python(tmp_path):
    quick = ["-q", "-p", "no:cacheprovider", "-m", "not (vm or heavy or slow)", "tests/farm"]
    assert " passed" in run(tmp_path, "python", "-m", "pytest", *quick, cwd=ROOT)
