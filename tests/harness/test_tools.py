import re

import pytest

from envfarm.harness.tool import ToolContext
from envfarm.harness.toolbox import execute
from envfarm.policy.protocol import Call

pytestmark = pytest.mark.vm


@pytest.fixture
def call(vm):
    async def call(tool, **args):
        return (await execute(Call(tool, args), ToolContext(vm, seconds_left=600))).output

    return call


async def test_files_are_written_read_edited_and_found(call, vm):
    assert await call("write_file", path="src/a.py", content="one\ntwo\n") == "Wrote src/a.py."
    await vm.write("crlf.txt", b"two\r\n")
    await vm.write("blob", b"two\0")
    assert await call("edit_file", path="src/a.py", old="one", new="1") == "Edited src/a.py."
    assert await call("read_file", path="src/a.py", limit=None) == "1\t1\n2\ttwo"
    assert await call("read_file", path="/workspace/src/a.py", offset="2") == "2\ttwo"
    assert await call("list_dir", path=".") == "blob\ncrlf.txt\nsrc/"
    assert await call("glob", pattern="**/*.py") == "src/a.py"
    assert await call("grep", pattern="^tw.$") == "crlf.txt:1:two\nsrc/a.py:2:two"
    assert await call("grep", pattern="two", path="src") == "src/a.py:2:two"
    assert await call("grep", pattern="three") == "No matches."


async def test_the_shell_reports_output_in_order_and_how_it_ended(call):
    assert await call("shell", command="echo a; echo b >&2; echo c") == "a\nb\nc\n"
    assert await call("shell", command="printf x; exit 4") == "x\n[Exit code 4.]"
    assert await call("shell", command="cat") == "[No output.]"
    assert "syntax error" in await call("shell", command="if then")
    late = await call("shell", command="echo partial; sleep 500", timeout=2)
    assert late == "partial\n[Timed out after 2 s, and was killed.]"
    assert "bytes cut" in await call("shell", command="seq 20000")


async def test_a_background_command_returns_at_once_and_logs(call):
    started = await call("shell", command='echo "it\'s up"; sleep 500', background=True)
    pid, log = re.fullmatch(r"Started process (\d+)\. .* to (\S+)\.\n", started).groups()
    check = f"until [ -s {log} ]; do :; done; kill -0 {pid} && cat {log}"
    assert await call("shell", command=check) == "it's up\n"


async def test_each_bad_call_gets_a_useful_message(call, vm):
    await vm.write("blob", b"\0")
    await vm.exec("truncate -s 1G huge")
    assert await call("read_flie") == "Error: unknown tool 'read_flie'; did you mean 'read_file'?"
    assert await call("edit_file", path="a") == (
        "Error: old: required, but missing\nUsage: edit_file(path, old, new)"
    )
    assert "comand: unknown key; did you mean 'command'?" in await call("shell", comand="ls")
    assert "timeout: should be greater than 0" in await call("shell", command="ls", timeout=0)
    assert await call("read_file", path="nope") == "Error: nope: No such file or directory."
    assert await call("list_dir", path="blob") == "Error: blob: Not a directory."
    assert "binary file" in await call("read_file", path="blob")
    assert "over 4 MiB" in await call("read_file", path="huge")
    assert "over 4 MiB" in await call("edit_file", path="huge", old="a", new="b")
    assert "blob: `old` is not in the file" in await call("edit_file", path="blob", old="a", new="")
    assert "Not a valid regular expression" in await call("grep", pattern="(")
    assert "null byte" in await call("read_file", path="a\0b")
    assert "too long" in await call("shell", command="x" * 200_000)


async def test_a_pattern_that_never_ends_does_not_take_the_agent_with_it(call):
    await call("write_file", path="a", content="a" * 60 + "!")
    assert "narrow it" in await call("grep", pattern="(a+)+$")
    assert await call("list_dir", path=".") == "a"
