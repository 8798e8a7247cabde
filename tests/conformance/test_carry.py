"""What reaches a grader under each `carry`."""

import pytest

from envfarm.episode import Status
from support import FIXED, add_task, run_episode, shell, write

pytestmark = pytest.mark.vm

LISTING = "find . -printf '%p %y %m %l\\n' | sort; find . -type f | sort | xargs cksum"
WORKSPACE = {"gone": "1", "old/a": "1", "run": "1", "to-link": "1"}
CHANGES = r"rm gone; mv old new; chmod 751 run; ln -sf new/a to-link; printf '\0\377' >binary"
# It keeps a number in memory, and adds 1 to it for each line that it is sent.
COUNTER = {
    "name": "counter",
    "command": ". /etc/counter; mkfifo /dev/in /dev/out; while read </dev/in; do"
    " echo $((n += 1)) >/dev/out; done",
    "ready": "test -p /dev/out",
}
COUNT = "echo >/dev/in; cat /dev/out"
SERVED = {"setup": "echo n=0 >/etc/counter", "services": [COUNTER]}


def reporting(command):
    return {"type": "command", "command": command}


def report_of(episode, index=0):
    return episode.grades[index].score.reason.partition("\n")[2]


async def carry_through(farm, carry):
    """What the grader finds of the policy's work outside the workspace."""
    look = "cat /opt/note /etc/hosts | grep -c mine; ls /tests; pgrep -c -x sleep; " + COUNT
    graders = reporting(f"{LISTING}; echo ===; {look}"), {"type": "pytest"}
    task = add_task(*graders, carry=carry, workspace=WORKSPACE, **SERVED)
    outside = "echo mine | tee /opt/note >>/etc/hosts; echo n=10 >/etc/counter"
    episode = await run_episode(
        farm,
        task,
        write("calc.py", FIXED),
        write("/tests/conftest.py", "raise SystemExit"),
        shell(f"{outside}; {COUNT}; {CHANGES}"),
        shell("exec sleep 600", background=True),
        shell(f"until pgrep -x sleep >/dev/null; do :; done; {LISTING}"),
    )
    listing, found = report_of(episode).split("\n===\n")
    assert episode.reward == 1 and "./new/a f" in listing and episode.submission["gone"] is None
    assert listing in episode.turns[-2].tool_calls[0].output
    return found.splitlines()[-4:]


async def test_files_carries_the_workspace_alone(farm):
    assert await carry_through(farm, "files") == ["0", "test_calc.py", "0", "1"]


async def test_disk_carries_every_file_and_starts_the_services_again(farm):
    assert await carry_through(farm, "disk") == ["2", "test_calc.py", "0", "11"]


@pytest.mark.needs("MEMORY_SNAPSHOTS")
async def test_live_carries_processes_and_their_memory(farm):
    assert await carry_through(farm, "live") == ["2", "test_calc.py", "1", "2"]


async def test_a_service_that_the_policy_broke_scores_0(farm):
    task = add_task(reporting("true"), carry="disk", **SERVED)
    episode = await run_episode(farm, task, write("/etc/counter", "exit 3"))
    assert (episode.status, episode.reward, episode.retries) == (Status.FINISHED, 0, 0)
    assert "service counter exited with status 3" in episode.grades[0].score.reason


@pytest.mark.needs("ISOLATION")
async def test_a_disk_that_no_longer_boots_scores_0(farm):
    unmount = "python3 -c \"import ctypes; ctypes.CDLL(None).umount2(b'/sys', 2)\""
    wreck = shell(f"{unmount}; rmdir /sys; touch /sys")
    episode = await run_episode(farm, add_task(reporting("true"), carry="disk"), wreck)
    assert (episode.status, episode.reward, episode.retries) == (Status.FINISHED, 0, 0)


@pytest.mark.needs("MEMORY_SNAPSHOTS")
async def test_each_grader_gets_its_own_fork_and_a_lost_runner_scores_0(farm):
    task = add_task(reporting(COUNT), reporting(COUNT), {"type": "pytest"}, carry="live", **SERVED)
    episode = await run_episode(farm, task, shell(f"{COUNT}; rm /usr/bin/python3"))
    assert [report_of(episode, index) for index in (0, 1)] == ["2", "2"]
    assert (episode.grades[2].score.value, episode.retries) == (0, 0)


@pytest.mark.parametrize(("older", "newer"), [("a.out", "b.c"), ("b.c", "a.out")])
async def test_files_keeps_the_order_of_dates_that_a_build_goes_by(farm, older, newer):
    task = add_task(reporting(f"test {newer} -nt {older}"))
    calls = shell(f"echo >{older}; touch -d '1 minute ago' {older}; echo >{newer}")
    assert (await run_episode(farm, task, calls)).reward == 1


async def test_disk_drops_the_policys_bytecode_which_no_diff_shows(farm):
    check = reporting("test ! -e __pycache__ && test -e lib/__pycache__/kept.pyc")
    setup = ["mkdir -p lib/__pycache__; touch lib/__pycache__/kept.pyc; sleep 0.1"]
    task = add_task(check, carry="disk", setup=setup)
    episode = await run_episode(farm, task, shell("mkdir __pycache__; touch __pycache__/calc.pyc"))
    assert episode.reward == 1
