"""Tool sets, tool plugins and the system prompt."""

import json
import shutil
from importlib.metadata import EntryPoint
from types import SimpleNamespace

import pytest

from envfarm import InputError, TaskSet, plugins
from envfarm.config import RunConfig
from envfarm.config.harness import HarnessConfig
from envfarm.episode import Episode, Status, Stop, Turn
from envfarm.errors import HarnessError
from envfarm.formats.config_file import load_config
from envfarm.formats.task_folder import save_task
from envfarm.formats.twins import problem_digest
from envfarm.harness.setup import Harness
from envfarm.harness.tool import MAX_OUTPUT_CHARS
from envfarm.harness.tool_set import BUILT_IN
from envfarm.harness.toolbox import refused
from envfarm.policy.protocol import Call
from envfarm_graders.rubric.evidence import Evidence
from harness import tools_for_tests
from harness.calling import caller
from support import ADD_TOML, add_task, add_task_folder, envfarm, read_rows, run_episode, shell

NO_VM = SimpleNamespace(link=SimpleNamespace(busy_seconds=0))


def plugin(name):
    return f"harness.tools_for_tests:{name}"


def names(run=None, task=None):
    toolbox = Harness(HarnessConfig(tools=run)).toolbox(add_task(tools=task))
    return [schema["function"]["name"] for schema in toolbox.schemas]


def test_a_task_chooses_from_or_adds_to_the_runs_tools_and_submit_is_always_there():
    *most, submit = BUILT_IN
    assert names() == [*most, submit] and names(task=[]) == [submit]
    assert names(["default", plugin("Count")]) == [*most, "count", submit]
    assert names(["submit", "grep", "grep"]) == ["grep", submit]
    assert names(["grep"], ["glob"]) == ["glob", submit]
    assert names(["grep"], ["default", tools_for_tests.Count]) == ["grep", "count", submit]
    assert names(["grep", "glob"], ["!grep", "!shell"]) == ["glob", submit]
    assert names(["shell"], ["!shell", plugin("OtherShell")]) == ["shell", submit]


def test_a_configs_tool_lies_beside_the_config(tmp_path):
    shutil.copy(tools_for_tests.__file__, tmp_path / "own.py")
    config = 'tasks = "t"\npolicy = "noop"\n[harness]\ntools = ["grep", "own.py:Count"]'
    (file := tmp_path / "run.toml").write_text(config)
    assert names(load_config(RunConfig, file, []).harness.tools) == ["grep", "count", "submit"]


def test_an_installed_tool_goes_by_its_entry_points_name(monkeypatch):
    point = EntryPoint("lines", plugin("Count"), "envfarm.tools")
    monkeypatch.setitem(plugins.registered("tools"), "lines", point)
    assert names(["lines"]) == ["count", "submit"]
    assert add_task(tools=[tools_for_tests.Count]).tools == ["lines"]


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("shel", "unknown tool 'shel'; did you mean 'shell'?"),
        ("!shel", "there is no tool 'shel' to leave out; did you mean 'shell'?"),
        ("!submit", "'submit' cannot be left out"),
        ("nowhere.py:Tool", "nowhere.py: no such file"),
        ("os:getcwd", "os:getcwd is not a subclass of envfarm.Tool"),
        (plugin("OtherShell"), "Shell and OtherShell are both named 'shell'"),
        (plugin("OwnSubmit"), "OwnSubmit is named 'submit'"),
        (plugin("Nameless"), "Nameless should set name"),
        (plugin("Silent"), "Silent should have a docstring"),
        (plugin("Blocking"), "Blocking should define `async def run`"),
        (plugin("Shapeless"), "Shapeless has arguments with no JSON Schema"),
    ],
)
def test_a_bad_entry_is_named(entry, cause):
    with pytest.raises(InputError) as in_task:
        Harness().check(add_task(tools=["default", entry]))
    with pytest.raises(InputError) as in_config:
        Harness(HarnessConfig(tools=["default", entry]))
    assert str(in_task.value).startswith(f"tools[1]: {cause}")
    assert str(in_config.value) == f"harness.{in_task.value}"


def test_the_tasks_system_prompt_wins_over_the_runs():
    harness = Harness(HarnessConfig(system_prompt='In {workspace}, say {"a": 1}'))
    assert harness.system_prompt(add_task(), "/app") == 'In /app, say {"a": 1}'
    assert harness.system_prompt(add_task(system_prompt="Mine"), "/app") == "Mine"
    assert "The project is in /app." in Harness().system_prompt(add_task(), "/app")


def test_a_task_that_uses_none_of_the_keys_has_the_digest_it_had():
    assert add_task().digest == "105f170c462d8313914b102c8a9d5fa6d83e7b21e72f4d3695bf0b742a315799"
    changes = {"tools": []}, {"system_prompt": "Hi"}, {"linter": "lint"}
    assert len({add_task(**change).digest for change in ({}, *changes)}) == 4


def test_a_saved_task_takes_its_tools_file_along(tmp_path):
    task = add_task(tools=["grep", f"{tools_for_tests.__file__}:Count"], linter="lint")
    save_task(task, tmp_path / "saved")
    [saved] = TaskSet.load(tmp_path / "saved")
    assert saved.tools == ["grep", f"{tmp_path}/saved/tools_for_tests.py:Count"]
    assert problem_digest(saved) == problem_digest(task)

    TaskSet([saved]).save(tmp_path / "tasks.jsonl")
    [row] = read_rows(tmp_path / "tasks.jsonl")
    assert row["tools"] == ["grep", "saved/tools_for_tests.py:Count"]


@pytest.mark.parametrize(
    ("how", "cause"),
    [
        ("crashes", r"raised ValueError: .* \(tools_for_tests.py:\d+\)"),
        ("lacks a file of the host", "raised FileNotFoundError"),
        ("lacks it in a thread", "raised FileNotFoundError"),
        ("lacks it in a task", "raised FileNotFoundError"),
        ("exits", "raised SystemExit"),
        ("cancels", "raised CancelledError"),
        ("forgets to return", "returned NoneType, not a string"),
        ("hangs", "gave no answer within 0.3 s"),
        pytest.param("blocks", "gave no answer", marks=pytest.mark.heavy),
    ],
)
async def test_a_plugins_own_fault_is_the_harnesss(how, cause):
    with pytest.raises(HarnessError, match=f"^tool acts {cause}"):
        await caller(NO_VM, tools=[plugin("Acts")])("acts", how=how)


async def test_a_plugins_output_is_capped_and_its_arguments_are_checked():
    call = caller(NO_VM, tools=[plugin("Acts")])
    output, refusal = await call("acts", how="rambles"), await call("acts", how="refuses")
    assert output.encode().endswith(b"xend") and refusal.startswith("Error: acts failed: nono")
    assert max(len(output), len(refusal)) < MAX_OUTPUT_CHARS + 100
    assert (await call("acts", how=1)).endswith("Usage: acts(how)")
    assert "not valid Unicode" in await call("acts", how="\ud800")
    assert await call("grep", pattern="a") == "Error: unknown tool 'grep'; choose from acts, submit"


async def test_a_judge_sees_the_calls_that_reached_a_plugin_and_no_prose():
    toolbox = Harness(HarnessConfig(tools=[plugin("Acts")])).toolbox(add_task())
    made = [
        Call("acts", {"how": "rambles", "PROSE": None}),
        Call("acts", {"how": "refuses"}),
        Call("acts", {"how": "PROSE", "acts failed": "PROSE"}),
        Call("PROSE", {"how": "PROSE"}),
        shell("PROSE"),
    ]
    calls = [await toolbox.execute(call, NO_VM, 60) for call in made]
    calls.append(refused(Call("acts", {"how": "PROSE"}), "not run, because the episode has ended."))
    turns = [Turn(tool_calls=calls, reasoning="PROSE"), Turn(text="PROSE", is_summary=True)]
    episode = Episode(id="e", task="add", status=Status.FINISHED, turns=turns)
    text = Evidence.of(add_task(), episode, tool_calls=True).show(99_999).text
    assert "Call 1: acts\n| how: rambles\n" in text and "Call 2: acts\n| how: refuses\n" in text
    assert "PROSE" not in text


@pytest.mark.vm
async def test_the_policys_doing_is_scored_and_a_crash_is_an_error(sandboxes):
    task = add_task(tools=[plugin("Count"), plugin("Acts")], time_limit=0.5)
    calls = [Call("count", {"path": path}) for path in ("calc.py", "nope")]
    episode = await run_episode(sandboxes, task, *calls, Call("acts", {"how": "keeps the VM busy"}))
    assert [turn.tool_calls[0].output for turn in episode.turns] == [
        "2",
        "Error: count failed: /workspace/nope: No such file or directory.",
        "Error: acts failed: the episode's time ran out.",
    ]
    assert (episode.stop, episode.reward) == (Stop.TIME_LIMIT, 0)
    crash = Call("acts", {"how": "crashes"})
    episode = await run_episode(sandboxes, task, crash, errors={"retries": 0})
    assert (episode.status, episode.reward) == (Status.ERROR, None) and "tool acts" in episode.error


@pytest.mark.vm
@pytest.mark.usefixtures("sandboxes")
def test_a_task_with_few_tools_is_run_validated_and_audited(tmp_path):
    task = add_task_folder(tmp_path / "add", f'tools = ["own.py:Count"]\n{ADD_TOML}')
    process = ("--backend", "process")
    result = envfarm("run", "--tasks", task, "--policy", "noop", *process, cwd=tmp_path)
    assert result.returncode == 2 and "task.toml: tools[0]: " in result.stderr

    shutil.copy(tools_for_tests.__file__, task / "own.py")
    lines = [("count", {"path": "calc.py"}), ("shell", {"command": "sed -i s/-/+/ calc.py"})]
    script = "\n".join(json.dumps({"tool": tool, "args": args}) for tool, args in lines)
    (tmp_path / "calls.jsonl").write_text(script)
    run = ("run", "--tasks", task, "--policy", "script:calls.jsonl", "--out", "out", *process)
    assert envfarm(*run, cwd=tmp_path).returncode == 0
    [row] = read_rows(tmp_path / "out/episodes.jsonl")
    turns = json.loads((tmp_path / f"out/transcripts/{row['id']}.json").read_text())["turns"]
    assert [turn["tool_calls"][0]["failed"] for turn in turns] == [False, True, False]
    assert row["reward"] == 0

    for check in (("validate", "--repeats", "1"), ("audit", "--only", "constant-answer")):
        result = envfarm("task", check[0], task, *check[1:], *process, cwd=tmp_path)
        assert result.returncode == 0, result.stdout + result.stderr
