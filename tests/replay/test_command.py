"""`envfarm shell RUN EPISODE`, as a process and on real VMs."""

import os
import signal
import subprocess
from subprocess import PIPE

import pytest

from envfarm import TaskSet
from envfarm.errors import GuestError, InputError
from envfarm.policy.oracle import OraclePolicy
from leaks import is_alive, scratch_folders, vmms
from replay.recording import ID, edit, edit_call, record, seen
from ssh.terminals import on_a_terminal, read_until, started
from support import ENVFARM, Plays, add_task, envfarm, shell, write

pytestmark = pytest.mark.vm


async def test_a_terminal_opens_where_the_episode_ended(farm, tmp_path):
    calls = [
        shell("exec sleep 600", background=True),
        write("/etc/motto", "outside"),
        shell(r"printf '\e[2J%s' $SRANDOM"),
    ]
    run = await record(farm, tmp_path, add_task(), Plays(calls))
    with on_a_terminal(run, ID, "--backend", "auto") as (process, keyboard):
        notes = read_until(keyboard, b"/workspace# ")
        assert b"backend: process" not in notes and b"after its 4 turns" in notes
        assert rb"recorded: \x1b[2J" in notes and b"\x1b[2J" not in notes
        os.write(keyboard, b"echo $(cat /etc/motto /proc/*/comm | grep -o 'outside\\|sleep')\r")
        read_until(keyboard, b"outside sleep")
        os.write(keyboard, b"exit 7\r")
        assert process.wait() == 7


async def test_only_the_oracle_is_root_again(farm, tmp_path):
    task = add_task(user="nobody", solution={"solve.sh": "id -un >who"})
    run = await record(farm, tmp_path, task, OraclePolicy("", None), spec="oracle")
    look = "cat who; stat -c %U /solution/solve.sh"
    assert await seen(run, look, backend="auto") == "nobody\nroot\n"
    # The same calls, had a model written them and had they seemed to work.
    edit(run / "run.json", lambda facts: facts["config"].update(policy="openai:mimic"))
    look = "ls /solution; id -un"
    assert await seen(run, look, backend="auto", assignments=["policy=oracle"]) == "nobody\n"


def test_a_validation_is_replayed_with_the_oracles_tools(sandboxes, tmp_path):
    task = add_task(tools=["read_file"], solution={"solve.sh": "echo done >/tmp/note"})
    TaskSet([task]).save(tasks := tmp_path / "tasks")
    run = tmp_path / "run"
    envfarm("task", "validate", tasks, "--repeats", 1, "--backend", "process", "--out", run)
    result = envfarm("shell", run, "00000-oracle-1-000", "--", "cat /tmp/note")
    assert result.stdout == "done\n" and "each output is as recorded" in result.stderr


async def test_a_wrecked_vm_opens_just_before(farm, tmp_path):
    calls = [write("a", "before"), shell("echo o >/proc/sysrq-trigger; sleep 60"), shell("ls")]
    run = await record(farm, tmp_path, add_task(), Plays(calls))
    with pytest.raises(InputError, match=r"wrecked in turn 1: the machine .* pass --turn 1"):
        await seen(run, "true")
    assert await seen(run, "cat a", turn=1, backend="auto") == "before"
    edit_call(run, 0, tool="shell", args=calls[1].args)
    with pytest.raises(GuestError, match=r"replaying turn 0 wrecked .* --turn 0 or less"):
        await seen(run, "true", turn=1, backend="auto")


async def test_a_command_and_ssh_get_stdout_to_themselves(sandboxes, tmp_path):
    run = await record(sandboxes, tmp_path, add_task(), Plays([write("a", "1"), write("a", "2")]))
    result = envfarm("shell", run, ID, "--turn", 1, "--", "cat a; exit 3")
    assert (result.returncode, result.stdout) == (3, "1") and "before turn 1" in result.stderr
    with started(*ENVFARM, "shell", run, ID, "--ssh", stdout=PIPE, text=True) as process:
        command = f"{process.stdout.readline().strip()} -n -oIdentityAgent=none cat a"
        assert subprocess.run(command, shell=True, stdout=PIPE).stdout == b"2"
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130


async def test_network_is_announced_and_ctrl_c_leaves_nothing(sandboxes, tmp_path):
    run = await record(sandboxes, tmp_path, add_task(), Plays([shell("true")]))
    with (tmp_path / "tasks/add/task.toml").open("a") as settings:
        settings.write('\n[network]\nrollout = ["example.test"]\n')
    edit_call(run, 0, args={"command": "sleep 600"})
    with on_a_terminal(run, ID) as (process, keyboard):
        notes = read_until(keyboard, b"Go on? [y/N]")
        assert b"network reaches example.test" in notes and not vmms(process.pid)
        os.write(keyboard, b"\r")
        assert process.wait() == 1
    with on_a_terminal(run, ID, "--backend", "auto") as (process, keyboard):
        read_until(keyboard, b"Go on? [y/N]")
        os.write(keyboard, b"y\r")
        read_until(keyboard, b"turn 0")
        assert (machines := vmms(process.pid))
        os.write(keyboard, b"\x03")
        assert b"Traceback" not in read_until(keyboard, b"\x1b[?25h")
        assert process.wait() == 130
    assert not scratch_folders(process.pid) and not any(map(is_alive, machines))
