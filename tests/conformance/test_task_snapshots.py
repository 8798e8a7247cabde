"""Set-up, services and sizes."""

import uuid

import pytest

from envfarm import Attempt, FarmError
from support import FIXED, add_task, run_episode, shell, write

pytestmark = pytest.mark.vm

COUNTER = {
    "name": "counter",
    "command": "sleep 1; mkfifo /run/n; for n in 1 2 3; do echo $n >/run/n; sleep 1; done",
    "ready": "test -p /run/n",
}


async def test_set_up_runs_once_and_every_clone_wakes_with_its_services_running(farm):
    setup = ["cat /proc/sys/kernel/random/uuid calc.py >/opt/made", "cp /opt/made copy"]
    seen = []
    for name in ("one", "two"):
        task = add_task(name=name, setup=setup, services=[COUNTER])
        async with farm.restore(await farm.snapshot(task)) as vm:
            assert (await vm.exec("head -n1 /run/n")).stdout == b"1\n"
            seen.append(await vm.read("copy"))
    assert seen[0] == seen[1] and seen[0].endswith(task.workspace["calc.py"].data)


async def test_a_grader_sees_the_set_up_and_only_the_policys_changes_are_submitted(farm):
    task = add_task(setup="echo 'zero = 0' >made.py")
    episode = await run_episode(farm, task, write("calc.py", f"import made\n{FIXED}"))
    assert (episode.reward, list(episode.submission)) == (1, ["calc.py"])


async def test_a_submitted_file_is_newer_than_the_set_up_and_stays_open_in_its_service(farm):
    logger = {"name": "log", "command": "exec 3>>log; exec sleep 9999", "ready": "pgrep -x sleep"}
    look = "[ calc.py -nt /tmp/then ] && [ log -ef /proc/$(pgrep -x sleep)/fd/3 ] && cat log"
    task = add_task(services=[logger], setup=["touch /tmp/then"])
    episode = await run_episode(farm, task, write("calc.py", FIXED), shell("echo used >>log"))
    async with Attempt(task, episode, farm).vm() as vm:
        assert (await vm.exec(look)).stdout == b"used\n"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"setup": ["true", "echo oops; false; true"]}, r"setup\[1\] exited with 1.*oops"),
        ({"setup": ["sleep 500"], "setup_timeout": 1}, r"setup\[0\] took over 1 s"),
        ({"services": [{**COUNTER, "command": "echo oops; exit 3"}]}, "counter exited.*3.*oops"),
        ({"setup": ["rm -r /var/log; touch /var/log"], "services": [COUNTER]}, "counter: File ex"),
        ({"services": [{**COUNTER, "ready": "false", "timeout": 1}]}, "not ready in 1 s"),
    ],
    ids=["set-up fails", "set-up hangs", "service fails", "no log", "never ready"],
)
async def test_a_failure_names_the_task_the_step_and_its_output(farm, fields, message):
    with pytest.raises(FarmError, match=f"task add: .*{message}"):
        await farm.snapshot(add_task(workspace={"unique": uuid.uuid4().hex}, **fields))


@pytest.mark.needs("ISOLATION")
async def test_a_task_has_its_own_cpus_and_memory_and_a_disk_larger_than_that(farm):
    async with farm.restore(
        await farm.snapshot(add_task(cpus=2, memory_mib=256, disk_mib=400))
    ) as vm:
        cpus, memory_kib = (await vm.exec("nproc; free | awk '/Mem/ {print $2}'")).stdout.split()
        assert int(cpus) == 2 and 200 << 10 < int(memory_kib) < 256 << 10
        fill = "echo first >big; dd if=/dev/zero bs=1M status=none >>big; head -n1 big; du -m big"
        result = await vm.exec(fill, timeout=500)
    first, size_mib, _ = result.stdout.split()
    assert first == b"first" and 350 < int(size_mib) < 400 and b"No space" in result.stderr
