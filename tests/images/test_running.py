"""Episodes on images with a WORKDIR, a USER and an ENV, and with neither bash nor Python."""

import pytest

from envfarm.episode import Status
from envfarm.policy.oracle import OraclePolicy
from image_support import ON_BUSYBOX, dockerfile
from support import ADD_CASES, add_task, run_episode, run_group, shell

pytestmark = pytest.mark.vm

IMAGE = f"""{ON_BUSYBOX}
ENV SIGN=+ UNIT=cm PATH=/opt/tools:/bin
WORKDIR /app
COPY sum.sh kept ./
"""
FILES = {"sum.sh": "echo $(($1 - $2))$UNIT\n", "kept": "kept\n"}
SUMS = {"type": "cases", "command": "sh sum.sh", "cases": [{"args": ["2", "3"], "expect": "5mm\n"}]}
SOLVE = {"solve.sh": 'sed -i "s/-/$SIGN/" sum.sh; echo "$(id -u) in $PWD"; exit 3'}


@pytest.fixture
def task_on(busybox, tmp_path):
    def make(text, *graders, **fields):
        image = dockerfile(tmp_path, text, FILES | {"busybox": busybox})
        defaults = {"workspace": {"notes/todo": "add"}, "solution": SOLVE, "env": {"UNIT": "mm"}}
        return add_task(*graders, image=image, **defaults | fields)

    return make


async def solved(farm, task):
    return (await run_group(farm, task, OraclePolicy("", None))).episodes[0]


async def test_an_image_with_only_busybox_is_solved_and_graded(sandboxes, task_on):
    command = {"type": "command", "command": 'test "$(sh sum.sh 1 1)" = 2mm'}
    guard = {"type": "diff", "protected": ["/app/kept"], "max_lines": 2}
    task = task_on(IMAGE, SUMS, command, guard)
    episode = await solved(sandboxes, task)
    assert episode.turns[0].tool_calls[-1].output == "0 in /app\n[Exit code 3.]"
    assert (episode.reward, list(episode.submission)) == (1, ["sum.sh"])

    calls = shell("echo x >kept", background=True), shell("until grep -q x kept; do :; done")
    episode = await run_episode(sandboxes, task, *calls)
    assert [grade.score.value for grade in episode.grades] == [0, 0, 0]


@pytest.mark.parametrize(
    ("grader", "carry", "cause"),
    [
        ({"type": "pytest"}, "files", "needs python3 3.9 or later, with pytest"),
        ({"type": "pytest"}, "disk", "needs python3 3.9 or later, with pytest"),
        (ADD_CASES, "files", "needs python3"),
        ({"type": "command", "command": "make check"}, "files", "has no program 'make'"),
    ],
)
async def test_a_program_that_the_image_lacks_is_an_error(sandboxes, task_on, grader, carry, cause):
    episode = await run_episode(sandboxes, task_on(IMAGE, grader, carry=carry))
    assert (episode.status, episode.reward) == (Status.ERROR, None)
    assert cause in episode.error


async def test_a_workdir_that_is_a_link_is_refused(sandboxes, task_on):
    task = task_on(
        IMAGE, SUMS, workdir="/srv/link", setup="cd /; rm -r $OLDPWD; ln -s /app $OLDPWD"
    )
    episode = await run_episode(sandboxes, task)
    assert "/srv/link is a link to /app; set `workdir` to that" in episode.error


@pytest.mark.slow
async def test_a_dockerfile_sets_the_folder_the_user_and_the_variables(farm, task_on):
    user = "RUN echo app:x:500:500::/home/app:/bin/sh >/etc/passwd\nUSER app"
    owners = {"type": "command", "command": "test $(stat -c %u . * notes/* | uniq) = $(id -u)"}
    episode = await solved(farm, task_on(IMAGE + user, SUMS, owners))
    assert episode.turns[0].tool_calls[-1].output.startswith("500 in /app\n")
    assert (episode.reward, list(episode.submission)) == (1, ["sum.sh"])


@pytest.mark.slow
async def test_pytest_runs_in_the_images_virtual_environment(farm, tmp_path):
    text = """FROM envfarm/python
RUN python3 -m venv --without-pip --system-site-packages /opt/venv && useradd -m dev
ENV PATH=/opt/venv/bin:$PATH PYTHONPATH=/app/lib
WORKDIR /app
USER dev
"""
    test = "import os, sys, sums\ndef test_it():\n"
    test += (
        "    assert (sys.prefix, os.environ['HOME'], sums.FIVE) == ('/opt/venv', '/home/dev', 5)"
    )
    files = {"tests": {"test_it.py": test}, "solution": {"lib/sums.py": "FIVE = 5"}}
    task = add_task({"type": "pytest"}, image=dockerfile(tmp_path, text), **files)
    episode = await solved(farm, task)
    assert episode.reward == 1, (episode.error, episode.grades)
