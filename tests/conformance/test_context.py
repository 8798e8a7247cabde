"""A task's `workdir`, `env` and `user`, wherever its commands run."""

import asyncssh
import pytest

from envfarm import FarmError
from envfarm.policy.oracle import OraclePolicy
from envfarm.policy.protocol import Call
from support import ADD_CASES, FIXED, add_task, run_episode, run_group, shell, write

pytestmark = pytest.mark.vm

PLACED = {"workdir": "/srv/my app", "env": {"FLAVOUR": "mint"}}
MAKES_DEV = """echo 'dev:x:1234:1234::/home/dev:/bin/bash' >>/etc/passwd
printf 'dev:x:1234:\\ncrew:x:77:other,dev\\n' >>/etc/group
install -d -o dev /home/dev
echo crew >/crew.txt && chgrp crew /crew.txt && chmod 640 /crew.txt
(umask 077; echo secret >private.txt)
echo "$(id -u) $FLAVOUR $PWD" >made.txt"""
AS_DEV = PLACED | {"user": "dev", "setup": MAKES_DEV}


def holds(condition):
    return {"type": "command", "command": condition}


async def output(vm, command, **options):
    result = await vm.exec(command, **options)
    return (result.stdout + result.stderr).decode().strip()


async def test_tools_and_graders_follow_the_workdir_and_env(farm):
    command = 'echo "$FLAVOUR" >taste; echo 1 >reward; [ "$PWD" = "/srv/my app" ] || rm reward'
    guard = {"type": "diff", "protected": ["/srv/my app/locked"]}
    task = add_task(holds(command) | {"reward_file": "reward"}, guard, **PLACED)
    calls = (
        shell("echo $PWD $FLAVOUR; rm calc.py"),
        write("locked", "b - a"),
        Call("glob", {"pattern": "*"}),
        Call("grep", {"pattern": "- a"}),
    )
    episode = await run_episode(farm, task, *calls)
    outputs = [call.output for turn in episode.turns for call in turn.tool_calls]
    assert outputs[:4] == ["/srv/my app mint\n", "Wrote locked.", "locked", "locked:1:b - a"]
    assert sorted(episode.submission) == ["calc.py", "locked"]
    assert [grade.score.value for grade in episode.grades] == [1, 0]


async def test_tasks_that_share_a_snapshot_keep_their_own_variables(farm):
    first = await farm.snapshot(add_task(env={"ONE": "1", "PATH": "/nowhere"}))
    second = await farm.snapshot(add_task(env={"TWO": "2"}))
    assert first.saved is second.saved
    async with farm.restore(first) as vm:
        assert await output(vm, 'echo "$ONE,$TWO,$PATH"') == "1,,/nowhere"
        assert await output(vm, "echo $ONE", env={"ONE": "mine"}) == "mine"
    async with farm.restore(second) as vm:
        assert await output(vm, 'echo "$ONE,$TWO"') == ",2"


async def test_the_root_folder_as_workdir_submits_nothing(farm):
    task = add_task(holds('[ "$PWD" = / ] && test -f /made'), workdir="/", carry="disk")
    episode = await run_episode(farm, task, shell("touch made"))
    assert (episode.reward, dict(episode.submission)) == (1, {})


@pytest.mark.lacks("USERS")
async def test_a_backend_with_no_users_refuses_one_by_name(farm):
    with pytest.raises(FarmError, match="no user but root, so not 'nobody'"):
        await farm.snapshot(add_task(user="nobody"))
    async with farm.restore(await farm.snapshot(add_task(user="0:0"))) as vm:
        assert await output(vm, "id -u") == "0"


@pytest.mark.needs("USERS")
async def test_commands_and_file_tools_have_the_users_rights(farm):
    calls = {
        "1234 1234 77 /home/dev dev": shell("echo $(id -u) $(id -G) $HOME $USER >/dev/stdout"),
        "0 mint /srv/my app": Call("read_file", {"path": "made.txt"}),
        "crew": Call("read_file", {"path": "/crew.txt"}),
        "Edited": Call("edit_file", {"path": "calc.py", "old": "-", "new": "+"}),
        "Wrote": write("new/file", "x"),
        "No matches.": Call("grep", {"pattern": "secret"}),
    }
    denied = [
        write("/etc/planted", "x"),
        Call("read_file", {"path": "private.txt"}),
        Call("edit_file", {"path": "/etc/passwd", "old": "dev:x:1234", "new": "dev:x:0"}),
        Call("list_dir", {"path": "/root"}),
        Call("grep", {"pattern": "root", "path": "/etc/shadow"}),
    ]
    owned = '[ "$(stat -c %u . calc.py made.txt new new/file | uniq) $(id -u)" = "1234 1234" ]'
    task = add_task(holds(f"{owned} && ! touch /tests/test_calc.py"), **AS_DEV)
    episode = await run_episode(farm, task, *calls.values(), *denied)
    outputs = [call.output for turn in episode.turns for call in turn.tool_calls]
    for expected, got in zip(calls, outputs, strict=False):
        assert expected in got
    assert ["Permission denied" in got for got in outputs[len(calls) : -1]] == [True] * len(denied)
    assert episode.reward == 1, episode.grades


@pytest.mark.needs("USERS", "MEMORY_SNAPSHOTS")
async def test_exec_takes_a_user_and_a_fork_keeps_the_tasks(farm):
    async with farm.restore(await farm.snapshot(add_task(**AS_DEV))) as vm:
        assert vm.workspace == "/srv/my app"
        assert await output(vm, "echo $(id -u) $HOME $FLAVOUR", user="root") == "0 /root mint"
        assert await output(vm, "echo $(id -u) $(id -G) $HOME", user="4321:crew") == "4321 77 /"
        with pytest.raises(ValueError, match="/etc/passwd has no user 'ghost'"):
            await vm.exec("true", user="ghost")
        await vm.exec("rm /etc/passwd", user="root")
        fork = await vm.snapshot()
    async with farm.restore(fork) as vm:
        assert await output(vm, "echo $(id -u) $FLAVOUR $PWD") == "1234 mint /srv/my app"


@pytest.mark.needs("USERS")
async def test_ssh_and_sftp_act_as_the_user(farm):
    snapshot = await farm.snapshot(add_task(**AS_DEV))
    async with (
        farm.restore(snapshot) as vm,
        vm.ssh() as access,
        asyncssh.connect("vm", config=[access.config], agent_path=None) as client,
        client.start_sftp_client() as sftp,
    ):
        ran = await client.run("echo $(id -u) $FLAVOUR $PWD >$(tty)", term_type="xterm")
        assert ran.stdout.strip() == "1234 mint /srv/my app"
        await sftp.mkdir("sent")
        assert (await sftp.stat("/srv/my app/sent")).uid == 1234
        with pytest.raises(asyncssh.SFTPPermissionDenied):
            await sftp.open("private.txt")


@pytest.mark.needs("USERS")
async def test_an_unknown_user_is_an_error_that_names_it(farm):
    with pytest.raises(FarmError, match="cannot run as ghost: /etc/passwd has no user 'ghost'"):
        await farm.snapshot(add_task(user="ghost"))


@pytest.mark.slow
@pytest.mark.needs("USERS")
@pytest.mark.parametrize("carry", ["files", "disk", "live"])
async def test_the_oracle_and_the_runners_work_as_the_user(farm, carry):
    script = "cp /solution/fixed.py calc.py; id -u"
    checks = "import os, calc\ndef test_it():\n"
    checks += (
        "    assert (os.getuid(), os.environ['FLAVOUR'], calc.add(2, 3)) == (65534, 'mint', 5)"
    )
    task = add_task(
        {"type": "pytest"},
        ADD_CASES,
        solution={"solve.sh": script, "fixed.py": FIXED},
        tests={"test_it.py": checks},
        user="nobody",
        carry=carry,
        **PLACED,
    )
    [episode] = (await run_group(farm, task, OraclePolicy("", None))).episodes
    assert episode.turns[0].tool_calls[-1].output == "65534\n"
    assert episode.reward == 1, (episode.error, episode.grades)


@pytest.mark.slow
async def test_the_images_files_in_the_workdir_are_the_starting_state(farm):
    edit = "import mmap, os; m = mmap.mmap(os.open('this.py', os.O_RDWR), 0); m[0] = m[0] + 1"
    task = add_task(holds("true"), workdir="/usr/lib/python3.11")
    episode = await run_episode(farm, task, shell(f'rm cgi.py; python3 -B -c "{edit}"'))
    assert (
        sorted(episode.submission) == sorted(episode.submission.originals) == ["cgi.py", "this.py"]
    )
