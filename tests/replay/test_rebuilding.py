"""What a replay makes of a record, on the process backend."""

import shutil

import pytest

from apply.samples import AMBIGUOUS, LOGGED, SHOP
from envfarm import Tool, ToolError
from envfarm.errors import PolicyError
from envfarm.policy.oracle import OraclePolicy
from envfarm.policy.protocol import Call
from envfarm.policy.scripted import NoopPolicy, Playback
from judge.mock_server import completion, serving
from replay.recording import ID, edit, edit_call, record, replayed, seen
from support import BUGGY, Plays, add_task, shell, write

pytestmark = pytest.mark.vm

NOISE = "head -c 9 /dev/urandom | base64"


class Turns(NoopPolicy):
    def __init__(self, turns):
        self.turns = turns

    def converse(self, prompt):
        return Playback(self.turns)


class Tally(Tool):
    """Add a mark."""

    name = "tally"
    then_fail: bool = False

    async def run(self, context):
        await context.vm.exec("printf x >>/tmp/tally")
        if self.then_fail:
            raise ToolError("too late.")
        return "Marked."


async def test_each_turn_has_its_machine_and_the_end_has_its_processes(sandboxes, tmp_path, caplog):
    job = shell("echo >/tmp/started; exec sleep 600", background=True)
    calls = [shell("printf a >>/tmp/log"), job, shell("printf b >>/tmp/log"), write("new", "c")]
    run = await record(sandboxes, tmp_path, add_task(), Plays(calls))
    look = "cat /tmp/log new; grep -lx sleep /proc/*/comm | wc -l; ls /tests /solution"
    assert await seen(run, look, turn=0) == "0\n"
    assert await seen(run, look, turn=1) == "a0\n"
    assert "before turn 1 (counting from 0), so after 1 of its 5 turns" in caplog.text
    assert "submi" not in caplog.text
    assert await seen(run, look) == "abc1\n"
    assert "4 calls: each output is as recorded" in caplog.text
    assert "the workspace is as submitted" in caplog.text and "WARNING" not in caplog.text


async def test_only_the_calls_that_reached_a_tool_run(sandboxes, tmp_path, caplog):
    mark = "printf y >>/tmp/tally"
    turns = [
        [Call("tally"), Call("tally", malformed="unreadable."), Call("tally", {"then_fail": True})],
        [Call("tally", {"tally failed": 1}), shell(mark, timeout=-1), write("/tmp/tally", "z")],
        [Call("submit"), Call("tally"), shell(mark)],
    ]
    tools = ["shell", f"{__file__}:Tally"]
    run = await record(sandboxes, tmp_path, add_task(), Turns(turns), harness={"tools": tools})
    wider = f"harness.tools={[*tools, 'write_file']}"
    assert await seen(run, "cat /tmp/tally", assignments=[wider]) == "xx"
    assert "runs again on this host: tally" in caplog.text and "diverged" not in caplog.text


async def test_a_divergence_is_named_and_the_workspace_put_right(sandboxes, tmp_path, caplog):
    calls = [
        shell("date +%T.%N"),
        shell(f"echo same; {NOISE} | tee noise; mktemp -p ."),
        shell(f"grep -qxFf noise /tmp/none || {NOISE}"),
    ]
    task = add_task(setup="echo kept >made")
    run = await record(sandboxes, tmp_path, task, Plays(calls))
    # As if the episode had taken another branch, which left these two alone.
    edit_call(run, 2, args={"command": f"echo lost >made; rm calc.py; {NOISE}"})
    noise, made, calc, *names = (await seen(run, "cat noise made; wc -l calc.py; ls")).split("\n")
    diff = (run / f"submissions/{ID}.diff").read_text()
    assert (f"+{noise}\n" in diff, made, calc) == (True, "kept", "2 calc.py")
    assert [name in diff for name in names if name.startswith("tmp.")] == [True]
    assert "2 diverged from the record, first in turn 1 (shell, line 2" in caplog.text
    assert "later in turn 2\n" in caplog.text and f"recorded: {noise}\n" in caplog.text
    assert "now as submitted: calc.py, made, noise, tmp." in caplog.text


async def test_files_that_a_process_may_use_are_only_reported(sandboxes, tmp_path, caplog):
    calls = [shell(f"{NOISE} >token; sleep 600 &")]
    run = await record(sandboxes, tmp_path, add_task(), Plays(calls))
    assert await seen(run, "cat token") not in (run / f"submissions/{ID}.diff").read_text()
    assert "so they stay: token" in caplog.text


async def test_a_server_gets_the_time_that_the_model_gave_it(sandboxes, tmp_path, caplog):
    calls = [shell("sleep 0.3; echo up >/tmp/up; sleep 600", background=True), shell("cat /tmp/up")]
    run = await record(sandboxes, tmp_path, add_task(), Plays(calls))

    def slow_model(data):
        data["seconds"]["model"] = 3 * 1.5
        data["turns"][1]["tool_calls"][0]["output"] = "up\n"

    edit(run / f"transcripts/{ID}.json", slow_model)
    await seen(run, "true")
    assert "each output is as recorded" in caplog.text


async def test_the_time_limit_cuts_only_the_call_that_it_cut(sandboxes, tmp_path, caplog):
    calls = [shell("sleep 600", timeout=0.2), shell("echo a >f; sleep 600; echo b >f")]
    run = await record(sandboxes, tmp_path, add_task(time_limit=1), Plays(calls))
    # On a host so slow that the limit would have passed before the second call.
    edit_call(run, 0, args={"command": "sleep 600", "timeout": 1})
    assert await seen(run, "cat f") == "a\n"
    assert "as recorded, but for the times in 1" in caplog.text and "WARNING" not in caplog.text


async def test_the_oracle_may_use_tools_that_the_task_leaves_out(sandboxes, tmp_path, caplog):
    task = add_task(tools=["read_file"], solution={"solve.sh": "echo done >note"})
    run = await record(sandboxes, tmp_path, task, OraclePolicy("", None), spec="oracle")
    assert await seen(run, "cat note; ls /solution") == "done\nsolve.sh\n"
    assert "WARNING" not in caplog.text


async def test_apply_asks_its_model_only_for_what_the_record_lacks(
    sandboxes, tmp_path, caplog, monkeypatch
):
    task = add_task(workspace={"calc.py": BUGGY, "shop.py": SHOP})
    apply = Call("apply", {"path": "shop.py", "sketch": AMBIGUOUS})
    async with serving() as server:
        server.script = [completion("UNSURE"), completion(LOGGED)]
        models = {"apply": {"spec": "openai:tiny", "base_url": server.url, "retries": 0}}
        policy = Plays([apply, apply, shell("cp shop.py /tmp; echo >shop.py")])
        run = await record(sandboxes, tmp_path, task, policy, models=models)
        assert await seen(run, "cat /tmp/shop.py") == LOGGED
        assert len(server.requests) == 2 and "WARNING" not in caplog.text

        def summarised(data):
            data["turns"][1]["tool_calls"][0]["output"] = ""
            data["turns"].insert(2, {"is_summary": True})

        edit(run / f"transcripts/{ID}.json", summarised)
        server.script = [completion(LOGGED)]
        assert await seen(run, "cat /tmp/shop.py") == LOGGED
        assert "so it is asked again" in caplog.text and "diverged" not in caplog.text
        monkeypatch.delenv("NO_SUCH_KEY", raising=False)
        keyless = ["models.apply.api_key_env=NO_SUCH_KEY"]
        assert await seen(run, "cat /tmp/shop.py", assignments=keyless) == SHOP
        assert "turn 1: could not replay apply: " in caplog.text and "NO_SUCH_KEY" in caplog.text


async def test_a_failed_rollout_of_a_task_that_moved_and_changed(sandboxes, tmp_path, caplog):
    def turns():
        yield [write("new", "a")]
        raise PolicyError("the engine went away")

    run = await record(sandboxes, tmp_path, add_task(), Turns(turns()), errors={"retries": 0})
    moved = shutil.move(tmp_path / "tasks", tmp_path / "other tasks")
    (moved / "add/workspace/extra").write_text("b")
    run = shutil.move(run, tmp_path / "other run")
    assert await seen(run, "cat new extra", tasks=str(moved)) == "ab"
    assert "workspace has changed since the run" in caplog.text
    assert "may be missing: the engine went away" in caplog.text and "submi" not in caplog.text


async def test_a_machine_that_lost_its_workspace_and_its_shell(sandboxes, tmp_path, caplog):
    calls = [shell("rm -r /workspace /usr/bin/bash /usr/bin/sh")]
    run = await record(sandboxes, tmp_path, add_task(), Plays(calls))
    async with replayed(run):
        assert "the workspace is as submitted" in caplog.text
        assert "no shell starts in this VM any more; try an earlier --turn" in caplog.text
