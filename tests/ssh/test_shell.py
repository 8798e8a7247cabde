"""`envfarm shell`, as a process."""

import os
import random
import signal
import subprocess
import sys
import termios
from subprocess import PIPE

import pytest

from envfarm.cli import main
from leaks import scratch_folders, vmms
from ssh.terminals import on_a_terminal, read_until, started
from support import ADD_TOML, BUGGY, ENVFARM, add_task_folder


@pytest.mark.vm
@pytest.mark.usefixtures("farm")
class TestWithAVm:
    def test_a_terminal_passes_on_keys_sizes_and_the_status(self):
        with on_a_terminal() as (process, keyboard):
            read_until(keyboard, b"/workspace# ")
            os.write(keyboard, b"stty size\r")
            read_until(keyboard, b"30 100")
            termios.tcsetwinsize(keyboard, (20, 50))
            # The size comes from a program that stays: bash drops a Ctrl-C that meets an exit.
            os.write(keyboard, b"until stty size | grep '20 5.' >now; do :; done; tail -f now\r")
            read_until(keyboard, b"20 50")
            os.write(keyboard, b"\x03")
            read_until(keyboard, b"/workspace# ")
            os.write(keyboard, b"exit $(($? - 100))\r")
            assert process.wait() == 30

    @pytest.mark.parametrize("victim", ["envfarm", "the VM"])
    def test_the_terminal_is_restored_after_a_kill(self, victim):
        with on_a_terminal("--", "echo $((6 * 7))!; sleep 600") as (process, keyboard):
            read_until(keyboard, b"42!")
            if victim == "envfarm":
                process.terminate()
            else:
                vmms(process.pid)[0].kill()
                read_until(keyboard, b"error: ")
            assert process.wait() == (128 + signal.SIGTERM if victim == "envfarm" else 1)
        assert not scratch_folders(process.pid)

    def test_a_command_in_one_task_of_a_set_works_in_a_pipeline(self, tmp_path):
        add_task_folder(tmp_path / "one")
        (add_task_folder(tmp_path / "two") / "workspace/name").write_text("two")
        data = random.Random(0).randbytes(1 << 20)
        command = ["sh", "-c", 'cat - "$@" >&2; cat name; sleep 600 & exit 9', "--", "calc.py"]
        argv = [*ENVFARM, "shell", tmp_path, "--task", "two", "--", *command]
        result = subprocess.run(argv, input=data, capture_output=True)
        assert (result.returncode, result.stdout) == (9, b"two")
        assert result.stderr.endswith(data + BUGGY.encode())

    def test_output_that_cannot_be_written_is_a_failure(self):
        argv = [*ENVFARM, "shell", "--backend", "process", "--", "yes"]
        with open("/dev/full", "wb") as full:
            result = subprocess.run(argv, input=b"", stdout=full, stderr=PIPE)
        assert result.returncode == 1 and b"output: No space left" in result.stderr

    def test_signals_that_envfarm_ignores_still_work_in_a_sandbox(self):
        argv = ["nohup", *ENVFARM, "shell", "--backend", "process", "--", "kill -HUP $$"]
        assert subprocess.run(argv, input=b"", stdout=PIPE).returncode == 128 + signal.SIGHUP

    def test_ssh_is_served_until_an_interrupt(self):
        with started(*ENVFARM, "shell", "--ssh", stdout=PIPE, text=True) as process:
            command = f"{process.stdout.readline().strip()} -n -oIdentityAgent=none hostname"
            assert subprocess.run(command, shell=True, stdout=PIPE).stdout == b"dev\n"
            process.send_signal(signal.SIGINT)
            assert process.wait() == 130
        assert not scratch_folders(process.pid)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("pyton", "unknown image 'pyton'; did you mean 'python'?"),
        ("no/such", "no/such: no such file"),
        ("python ls", "a command goes after --"),
        ("set", "holds 2 tasks; pick one, as in --task one"),
        ("set --task tw", "no task is called 'tw'; did you mean 'two'?"),
        ("typo", "typo/task.toml: unknown image 'pyton'"),
        ("--task one", "'python' is not one"),
        ("--backend qmu", "qemu"),
        ("--port 22", "need --ssh"),
        ("--ssh -- ls", "--ssh takes no command"),
        ("--ssh --host 0.0.0.0", "not a loopback address"),
        ("--ssh --port -1", "port: should be from 0 to 65535"),
        ("--ssh --authorized-keys set", "set: is a directory"),
    ],
)
def test_bad_input_gets_one_line(arguments, message, tmp_path, monkeypatch, capsys):
    for name in ("one", "two"):
        add_task_folder(tmp_path / "set" / name)
    add_task_folder(tmp_path / "typo", f'image = "pyton"\n{ADD_TOML}')
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["envfarm", "shell", *arguments.split()])
    with pytest.raises(SystemExit) as ending:
        main()
    [line] = capsys.readouterr().err.splitlines()
    assert ending.value.code == 2 and message in line
