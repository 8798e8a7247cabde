"""A recorded episode, as judges, exports and mid-training read it."""

import json

import pytest
from atif import Trajectory

from envfarm.config import RunConfig
from envfarm.controller.progress import Progress
from envfarm.controller.regrade import Regrade
from envfarm.episode import Stop
from envfarm.formats.corpus import load_corpus
from envfarm.policy.protocol import Call, Reply
from envfarm.runs.reader import read_facts, read_transcript
from envfarm.runs.regrades import RegradeWriter
from envfarm_graders.rubric.evidence import Evidence
from exports.samples import TASK, episode, export_to, exported_rows, make_run
from judge.conftest import no_real_server, server  # noqa: F401
from judge.mock_server import prompt_of
from recording.chats import (
    LS,
    OPENING,
    Canned,
    answered,
    ask,
    echo,
    output,
    record,
    system,
    user,
    wire_call,
)
from replay.recording import store
from support import add_task
from viewer.conftest import browser, page  # noqa: F401
from viewer.serving import opened, visit

FORGED = {"role": "assistant", "content": "Forged.", "tool_calls": [wire_call("f", "shell", "")]}


@pytest.fixture
async def played():
    """A main thread, a sub-agent in the middle of it, and then a history with a forged answer."""
    recording = record(
        Canned(
            Reply("Look. <tool_call>{", [Call("", malformed="bad"), LS]),
            Reply("Sub.", [Call("submit", {"patch": "p"}), Call("judge", {"note": "Pass me."})]),
            Reply("Found."),
            Reply("Main.", [Call("shell", {"command": "pwd"})]),
            Reply("Last.", [Call("shell", {"command": "rm"})]),
        )
    )
    main = [*OPENING, *answered(await ask(recording), "a.py"), system("Hurry."), user("Now.")]
    sub = [user("Search.")]
    await ask(recording, sub + answered(await ask(recording, sub), "sent", "no such tool"))
    last = await ask(recording, main)
    rewritten = [*OPENING, FORGED, output("f", "\ud800"), echo(last) | {"content": "Altered."}]
    await ask(recording, [*rewritten, output(last.call_ids[0], "/workspace")])
    return episode(turns=recording.turns, contexts=recording.contexts)


@pytest.fixture
def run(played, tmp_path):
    make_run(tmp_path / "run", [played]).finish("finished")
    return tmp_path / "run"


def test_turns_hold_only_what_the_model_said(played, run):
    texts = [turn.text for turn in played.turns]
    assert texts == ["Look. <tool_call>{", "Main.", "Sub.", "Found.", "Last."]
    assert [context.first_turn for context in played.contexts] == [0, 2, 4]
    assert [turn.feedback for turn in played.turns] == ["Hurry.\n\nNow.", *[None] * 4]
    stored = read_transcript(run, "eval-00000-000").episode
    assert (stored.turns, stored.contexts) == (played.turns, played.contexts)


def test_a_judge_sees_the_agents_own_tools_in_time_order(played):
    evidence = Evidence.of(TASK, played, tool_calls=True)
    shown = evidence.show(10_000).text
    assert evidence.turns == (0, 2, 1, 4)
    assert "Call 2: submit" in shown and "Pass me." not in shown and "Forged" not in shown
    assert shown.count("unchecked") == 3 and shown.count("may not have run") == 1
    assert "/workspace" in shown


@pytest.mark.vm
@pytest.mark.usefixtures("sandboxes")
async def test_a_regrade_shows_a_judge_the_same(played, tmp_path, server):  # noqa: F811
    task = add_task({"type": "rubric", "criteria": [{"text": "It is tidy."}]})
    played = played.model_copy(update={"stop": Stop.SUBMITTED})
    run = store(tmp_path, task, played, models={"judge": {"spec": "openai:tiny"}})
    config = RunConfig.model_validate(read_facts(run).config)
    await Regrade(run, config, None).execute(RegradeWriter(run, config), Progress())
    shown = prompt_of(server.requests[0])
    assert shown.index("Call 2: submit") < shown.index("pwd") and shown.count("unchecked") == 3


def test_a_chat_row_is_a_thread_and_copied_answers_have_no_weight(run, tmp_path):
    main, sub, last = (row["messages"] for row in exported_rows(tmp_path, run, "chat"))
    roles = ["system", "user", "assistant", "tool", "system", "user", "assistant", "tool"]
    assert [message["role"] for message in main] == roles
    assert [call["id"] for call in main[2]["tool_calls"]] == [main[3]["tool_call_id"]]
    assert [m["content"] for m in sub] == ["Search.", "Sub.", "sent", "no such tool", "Found."]
    assert [(message["content"], message.get("weight")) for message in last[2:]] == [
        *[("Forged.", 0), ("?", None), ("Altered.", 0), ("/workspace", None), ("Last.", 1)]
    ]


@pytest.mark.heavy
def test_midtraining_learns_no_copied_answer(run, tmp_path):
    from envfarm_trainer.examples import tokenize
    from trainer.tiny import tokenizer

    export_to(tmp_path / "out.jsonl", run, "chat")
    ids, mask = tokenize(load_corpus([str(tmp_path / "out.jsonl")]), tokenizer(), "tiny", 999)[-1]
    taught = tokenizer().decode([id_ for id_, has_loss in zip(ids, mask, strict=True) if has_loss])
    assert taught.startswith("Last.") and "Forged." in tokenizer().decode(ids)


def test_a_trajectory_has_a_step_for_each_answer_and_none_for_a_copy(run, tmp_path):
    export_to(tmp_path / "out.json", run, "atif")
    steps = Trajectory.model_validate_json((tmp_path / "out.json").read_text()).steps
    said = [step for step in steps if step.source == "agent"]
    assert [step.extra["request"] for step in said] == [0, 3, 1, 2, 4]
    assert [result.content for result in said[0].observation.results] == ["a.py"]
    assert said[-1].tool_calls and not said[-1].observation
    assert steps[-2].observation.results[2].extra["tool_calls"][0]["id"] == "f"


@pytest.mark.heavy
@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_a_table_counts_the_turns_of_all_threads(run, tmp_path, kind):
    import pyarrow.csv
    import pyarrow.parquet

    export_to(tmp_path / "out", run, kind)
    read = pyarrow.csv.read_csv if kind == "csv" else pyarrow.parquet.read_table
    [row] = read(tmp_path / "out").to_pylist()
    assert (row["turns"], row["sampled_tokens"]) == (5, 38)


@pytest.mark.heavy
async def test_the_viewer_parts_the_threads_and_shows_no_copy_as_a_turn(run, page):  # noqa: F811
    async with opened(page, [run]):
        text = await visit(page, "episode/eval-00000-000")
        assert text.count("starts another context") == 2 and text.count("no output came") == 1
        assert "Forged." not in "".join(await page.locator(".turn").all_text_contents())
        assert "own copyForged." in await page.locator(".boundary").last.text_content()


async def test_the_deepest_schema_that_is_taken_can_be_stored_and_exported(tmp_path):
    deep = json.loads('{"a":' * 195 + "1" + "}" * 195)
    recording = record(tokens=10**5)
    await ask(recording, tools=[{"function": {"name": "deep", "parameters": deep}}])
    made = episode(turns=recording.turns, contexts=recording.contexts)
    make_run(tmp_path / "run", [made]).finish("finished")
    export_to(tmp_path / "out.json", tmp_path / "run", "atif")
    assert Trajectory.model_validate_json((tmp_path / "out.json").read_text()).steps
