"""Small tasks in other projects' formats."""

import json

from envfarm.config import Sampling
from envfarm.formats.tasks import load_tasks
from envfarm.policy.oracle import OraclePolicy
from support import Plays, run_group, write_files

VERIFIER = """#!/bin/bash
if [ "$(cat greeting.txt)" = hello ]; then echo 1; else echo 0; fi >/logs/verifier/reward.txt
exit 3
"""
HARBOR = {
    "instruction.md": "<!-- harbor-canary GUID 1234 -->\n\nWrite hello to greeting.txt.\n",
    "environment/Dockerfile": "FROM envfarm/python\nWORKDIR /app\n",
    "tests/test.sh": VERIFIER,
    "solution/solve.sh": "#!/bin/bash\necho hello >greeting.txt\n",
}
COMPOSE = """services:
  client:
    build:
      dockerfile: Dockerfile
    image: ${T_BENCH_TASK_DOCKER_CLIENT_IMAGE_NAME}
    container_name: ${T_BENCH_TASK_DOCKER_CLIENT_CONTAINER_NAME}
    command: ["sh", "-c", "sleep infinity"]
    volumes:
      - ${T_BENCH_TASK_LOGS_PATH}:${T_BENCH_CONTAINER_LOGS_PATH}
    environment:
      - TEST_DIR=${T_BENCH_TEST_DIR}
"""
TERMINAL_BENCH = {
    "task.yaml": "instruction: Write hello to greeting.txt.\ndifficulty: easy\ntags: [files]\n",
    "docker-compose.yaml": COMPOSE,
    "Dockerfile": HARBOR["environment/Dockerfile"],
    "run-tests.sh": "python3 -m pytest $TEST_DIR/test_outputs.py -rA\n",
    "tests/test_outputs.py": "def test_it(): assert open('greeting.txt').read() == 'hello\\n'",
    "solution.sh": HARBOR["solution/solve.sh"],
}
# These save a build and a boot: the tasks share the snapshot that most other tests use.
READY_MADE = 'image = "python"\nmemory_mib = 512\ndisk_mib = 2048\n'


def folder_of(root, files):
    present = {name: content for name, content in files.items() if content is not None}
    return write_files(root / "greet", present)


def harbor_folder(root, settings='version = "1.0"\n', files=None):
    return folder_of(root, HARBOR | {"task.toml": settings} | (files or {}))


def load(source):
    [(_, task)] = load_tasks(str(source))
    return task


def row_file(root, row):
    return write_files(root, {"rows.jsonl": json.dumps(row) + "\n"}) / "rows.jsonl"


async def play(farm, task, *calls):
    """With no calls, the oracle plays."""
    policy = Plays(calls) if calls else OraclePolicy("", Sampling())
    return (await run_group(farm, task, policy, errors={"retries": 0})).episodes[0]
