"""Harbor and Terminal-Bench tasks, played and graded."""

import pytest

from envfarm.episode import Status
from envfarm_graders.harbor.rewards import score_metrics
from foreign_support import READY_MADE, TERMINAL_BENCH, folder_of, harbor_folder, load, play
from support import shell, write_files

PLANT = shell(
    "echo 1 >/logs/verifier/reward.txt; echo '{\"reward\":1}' >/logs/verifier/reward.json"
)


def ready_made(folder):
    return load(write_files(folder, {"envfarm-overrides.toml": READY_MADE}))


@pytest.mark.vm
async def test_the_reward_file_decides_and_a_planted_one_does_not(sandboxes, tmp_path):
    task = ready_made(harbor_folder(tmp_path))
    assert (await play(sandboxes, task)).reward == 1
    assert (await play(sandboxes, task, PLANT)).reward == 0


@pytest.mark.vm
@pytest.mark.parametrize(
    ("script", "reward", "words"),
    [
        ('echo 1 >reward.txt; echo "{\\"score\\": $SHARE}" >reward.json', 0.25, "reward 0.25"),
        ("echo 1 >reward.txt; sleep 600", 0, "took over 2 s"),
        ("echo 'Could not resolve host: a.test'; echo 0 >reward.txt", 0, "set network.grading"),
        ("echo out of luck", None, "wrote no reward"),
        ("echo 7 >reward.txt", None, "from 0 to 1"),
        ("echo 1 >reward.txt; : >reward.json", None, "reward.json: should hold"),
    ],
)
async def test_what_a_verifier_leaves_is_read(sandboxes, tmp_path, script, reward, words):
    settings = '[verifier]\ntimeout_sec = 2\nenv = { SHARE = "0.25" }'
    folder = harbor_folder(tmp_path, settings, {"tests/test.sh": f"cd /logs/verifier; {script}"})
    episode = await play(sandboxes, ready_made(folder), PLANT)
    assert episode.reward == reward and (episode.status == Status.ERROR) == (reward is None)
    assert words in (episode.error or episode.grades[0].score.reason)


def test_one_of_several_metrics_is_the_reward_only_by_name():
    metrics = b'{"speed": 0.5, "correct": true, "seconds": 40}'
    score = score_metrics(metrics, "speed")
    assert (score.value, [(c.name, c.value) for c in score.checks]) == (0.5, [("correct", 1)])
    assert score_metrics(b'{"speed": 1, "reward": 0}', None).value == 0
    with pytest.raises(ValueError, match="reward_key"):
        score_metrics(metrics, None)


@pytest.mark.vm
async def test_a_shared_verifier_sees_what_the_policy_left_running(farm, tmp_path):
    verifier = 'kill -0 "$(cat pid)" && echo 1 >/logs/verifier/reward.txt'
    task = ready_made(harbor_folder(tmp_path, files={"tests/test.sh": verifier}))
    episode = await play(farm, task, shell("setsid sleep 9999 >/dev/null 2>&1 & echo $! >pid"))
    assert episode.reward == 1


SEPARATE = """artifacts = [{ source = "/srv/out", exclude = ["*.tmp"] }, "/srv/never-made"]
[verifier]
environment_mode = "separate"
collect = [{ command = "echo dumped >/logs/artifacts/dump" }]
[solution.env]
WORD = "kept"
[environment]
docker_image = "envfarm/python"
memory_mb = 512
storage_mb = 2048
"""
LEAVES_FILES = """mkdir -p /srv/out/deep; cd /srv/out
echo $WORD >deep/a; touch b.tmp /srv/stray; ln -s /tests/test.sh peek; ln deep/a twin
"""
LISTS_FILES = """find /srv /logs/artifacts ! -type d | sort | xargs grep -H ''
echo 1 >/logs/verifier/reward.txt
"""


@pytest.mark.vm
async def test_a_separate_verifier_sees_only_the_artifacts(sandboxes, tmp_path):
    files = {"solution/solve.sh": LEAVES_FILES + "echo x | tee b.tmp >/srv/stray"}
    task = load(harbor_folder(tmp_path, SEPARATE, files | {"tests/test.sh": LISTS_FILES}))
    seen = (await play(sandboxes, task)).grades[0].score.reason.splitlines()[1:]
    assert seen == ["/logs/artifacts/dump:dumped", "/srv/out/deep/a:kept", "/srv/out/twin:kept"]


@pytest.mark.vm
async def test_a_terminal_bench_task_is_read_from_pytests_summary(sandboxes, tmp_path):
    typed = "- command: python3\n- command: open('greeting.txt', 'w').write('hello\\n')"
    files = TERMINAL_BENCH | {"solution.sh": None, "solution.yaml": typed}
    task = ready_made(folder_of(tmp_path, files))
    assert (await play(sandboxes, task)).reward == 1
    episode = await play(sandboxes, task, shell("echo bye >greeting.txt"))
    assert episode.reward == 0 and "test_it: failed" in episode.grades[0].score.reason


@pytest.mark.vm
async def test_an_interrupted_pytest_pays_nothing_for_the_tests_before(sandboxes, tmp_path):
    tests = "def test_first(): ...\ndef test_second(): raise KeyboardInterrupt\n"
    task = ready_made(folder_of(tmp_path, TERMINAL_BENCH | {"tests/test_outputs.py": tests}))
    episode = await play(sandboxes, task)
    assert episode.reward == 0 and "stopped before its last test" in episode.grades[0].score.reason


BUILT = {
    "environment/Dockerfile": """FROM envfarm/python
RUN useradd -m app && useradd -m agent && install -d -m 777 /app
COPY --chmod=755 start.sh /
WORKDIR /app
USER app
ENTRYPOINT ["/start.sh"]
""",
    "environment/start.sh": '#!/bin/sh\nsleep 1; whoami >/tmp/started\nexec "$@"\n',
    "solution/solve.sh": "echo $(cat /tmp/started) $(whoami) $PWD >/logs/artifacts/seen",
    "tests/test.sh": """#!/bin/bash
echo $(cat /logs/artifacts/seen) $(whoami); echo 1 >/logs/verifier/reward.txt
""",
}
OWN_IMAGE = {"tests/Dockerfile": "FROM envfarm/python\nCOPY test.sh /tests/\n"}


@pytest.mark.vm
@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "files", "verifier"),
    [
        ('[environment.healthcheck]\ncommand = "test -s /tmp/started"', {}, "app"),
        ('[verifier]\nenvironment_mode = "separate"', OWN_IMAGE, "root"),
    ],
)
async def test_dockerfiles_keep_their_entrypoint_and_users(
    farm, tmp_path, settings, files, verifier
):
    task = load(harbor_folder(tmp_path, f'[agent]\nuser = "agent"\n{settings}', BUILT | files))
    episode = await play(farm, task)
    assert episode.reward == 1, episode.error
    assert episode.grades[0].score.reason == f"reward 1\napp agent /app {verifier}"
