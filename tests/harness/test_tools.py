import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from envfarm.harness.tool import MAX_OUTPUT_CHARS
from envfarm.harness.tool_set import BUILT_IN
from envfarm.harness.toolbox import Toolbox
from envfarm.policy.protocol import Call
from harness.calling import caller
from support import add_task

pytestmark = pytest.mark.vm


@pytest.fixture
def call(vm):
    return caller(vm)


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
    assert "binary file of 1073741824 bytes" in await call("read_file", path="huge")
    assert "over 256 MiB" in await call("edit_file", path="huge", old="a", new="b")
    assert "blob: `old` is not in the file" in await call("edit_file", path="blob", old="a", new="")
    assert "Not a valid regular expression" in await call("grep", pattern="(")
    assert "null byte" in await call("read_file", path="a\0b")
    assert "too long" in await call("shell", command="x" * 200_000)


async def test_a_pattern_that_never_ends_does_not_take_the_agent_with_it(call):
    await call("write_file", path="a", content="a" * 60 + "!")
    assert "narrow it" in await call("grep", pattern="(a+)+$")
    assert await call("list_dir", path=".") == "a"


async def test_a_huge_file_is_read_searched_and_edited_in_the_guest(sandbox):
    vm, call = sandbox, caller(sandbox)
    await vm.exec("{ yes $(printf %099d 0) | head -n 400000; echo 'last = 1'; } >log")
    first = await call("read_file", path="log", limit=1)
    assert first == f"1\t{'0' * 99}\n[The file has 40000009 bytes. Go on with offset=2.]"
    assert await call("edit_file", path="log", old="last = 1", new="last = 22") == "Edited log."
    assert await call("read_file", path="log", offset=400_001) == "400001\tlast = 22"
    assert (await call("edit_file", path="log", old="last = 23", new="")).endswith(
        "The nearest text is:\n400001\tlast = 22"
    )


async def test_an_edit_keeps_what_is_not_content_and_survives_a_full_disk(farm):
    files = "printf '\\377\\376a\\0' >wide; echo old >a; chown nobody:tty a; chmod 4750 a"
    task = add_task(user="nobody")
    async with farm.restore(await farm.snapshot(task)) as vm:
        call = caller(vm)
        await vm.as_root().exec(f"{files}; ln a hard; ln -s a soft; echo x >roots")
        assert await call("edit_file", path="soft", old="old", new="longer") == "Edited soft."
        facts = await vm.exec("cat hard; stat -c '%a %U:%G %h' a; readlink soft")
        assert facts.stdout == b"longer\n4750 nobody:tty 2\na\n"
        assert "Permission denied" in await call("edit_file", path="roots", old="x", new="y")
        assert (await call("read_file", path="wide")).startswith("1\ta\n[The file is UTF-16")
        assert await call("read_file", path="/proc/sys/kernel/ostype") == "1\tLinux"

        await vm.write("b", content := b"old\n" + b"rest\n" * 2000)
        await vm.exec("fallocate -l 1T /tmp/most; cat /dev/zero >/tmp/rest")
        full = "Error: b: No space left on device."
        assert await call("edit_file", path="b", old="old", new="x" * 999_999) == full
        assert await call("write_file", path="b", content="x" * 3_000_000) == full
        assert await vm.read("b") == content
        assert await call("edit_file", path="b", old="old", new="") == "Edited b."


@pytest.fixture
async def sandbox(sandboxes):
    async with sandboxes.restore(await sandboxes.snapshot(add_task())) as vm:
        yield vm


ODD_TEXTS = ["", ".", "calc.py", "calc.py/x", "-", "\0", "\ud800", "\n", "/dev/zero", "/dev/stdin"]
ODD_TEXTS += ["def", "(" * 5000, "a{99999999999}", "[", "x" * 9_000_000, "é" * 4000, "$(", "1"]
ODD_VALUES = [0, 1, -1, 10**30, 1e308, 1e-300, float("nan"), True, None, [], {"a": [1]}]


@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from(list(BUILT_IN.values())), st.data())
async def test_no_arguments_crash_a_built_in_tool(sandbox, tool, data):
    args = {
        name: data.draw(st.sampled_from(ODD_TEXTS if field.annotation is str else ODD_VALUES))
        for name, field in tool.model_fields.items()
    }
    output = (await Toolbox().execute(Call(tool.name, args), sandbox, 60)).output
    assert output.encode() and len(output) < 2 * MAX_OUTPUT_CHARS
